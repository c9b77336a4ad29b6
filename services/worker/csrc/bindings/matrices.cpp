// The packed weights.
#include "bindings/module.h"
#include "code_matrix.h"
#include "dense_matrix.h"

namespace stanchion {
namespace {

using Weights = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Bytes = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Scales = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

Format format_of(const Weights& weights) {
  auto code = nb::dlpack::dtype_code(weights.dtype().code);
  int bits = weights.dtype().bits;
  if (code == nb::dlpack::dtype_code::Bfloat && bits == 16) return Format::kBFloat16;
  if (code == nb::dlpack::dtype_code::Float && bits == 16) return Format::kFloat16;
  if (code == nb::dlpack::dtype_code::Float && bits == 32) return Format::kFloat32;
  if (code == nb::dlpack::dtype_code::Int && bits == 8) return Format::kW8A8;
  throw std::invalid_argument("weights must be bfloat16, float16, float32 or int8");
}

std::shared_ptr<Matrix> pack_matrix(Processor& processor, const std::vector<Weights>& tensors,
                                    Format format, bool gated, const std::vector<float>& scales) {
  std::vector<MatrixPart> parts;
  size_t num_scaled = 0;
  for (const Weights& tensor : tensors) {
    parts.push_back({tensor.data(), format_of(tensor), int(tensor.shape(0)), int(tensor.shape(1))});
    if (format != Format::kW8A8) continue;
    require(scales.size() >= num_scaled + tensor.shape(0),
            "int8 weights need one scale per output");
    parts.back().scales = scales.data() + num_scaled;
    num_scaled += tensor.shape(0);
  }
  nb::gil_scoped_release released;
  return dense_matrix(processor, parts, format, gated);
}

// Each is a type's name and a span.
std::vector<Plane> read_planes(nb::handle scheme, const char* name) {
  std::vector<Plane> planes;
  for (auto [type, span] : field<std::vector<std::pair<FactorType, int>>>(scheme, name)) {
    planes.push_back({type, span});
  }
  return planes;
}

void make_code_matrix(CodeMatrix* self, Processor& processor, nb::handle scheme, int num_outputs,
                      bool gated, bool in_float32) {
  const auto inputs = field<nb::bytes>(scheme, "inputs");
  const auto* first = static_cast<const int32_t*>(inputs.data());
  new (self) CodeMatrix(processor,
                        {field<CodeType>(scheme, "type"),
                         field<int>(scheme, "zero"),
                         read_planes(scheme, "scales"),
                         read_planes(scheme, "minima"),
                         read_planes(scheme, "zeros"),
                         field<int>(scheme, "num_places"),
                         {first, first + inputs.size() / sizeof(int32_t)}},
                        num_outputs, gated, in_float32);
}

void fill(CodeMatrix& matrix, Processor& processor, int first_output, const Bytes& codes,
          const std::vector<Bytes>& factors, const Scales& scales) {
  const size_t count = codes.shape(0), num_places = matrix.num_places();
  require(codes.shape(1) == num_places && scales.shape(0) == count &&
              factors.size() == matrix.planes().size(),
          "the rows must have all of the matrix's places and factors");
  CodeRows rows = {int(count), codes.data(), {}, scales.data()};
  for (size_t i = 0; i < factors.size(); ++i) {
    const Plane& plane = matrix.planes()[i];
    const size_t row_bytes = ceil_div<size_t>(num_places, plane.span) * plane.value_bytes;
    require(factors[i].shape(0) == count && factors[i].shape(1) == row_bytes,
            "a factor needs a value for each span of each row");
    rows.factors.push_back(reinterpret_cast<const std::byte*>(factors[i].data()));
  }
  nb::gil_scoped_release released;
  matrix.fill(processor, first_output, rows);
}

}  // namespace

void bind_matrices(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::kFloat32)
      .value("bfloat16", Format::kBFloat16)
      .value("bfloat16_dot", Format::kBFloat16Dot)
      .value("float16", Format::kFloat16)
      .value("int16", Format::kInt16)
      .value("int8", Format::kInt8)
      .value("w8a8", Format::kW8A8);
  nb::enum_<CodeType>(module, "CodeType")
      .value("int4", CodeType::kInt4)
      .value("int5", CodeType::kInt5)
      .value("int6", CodeType::kInt6)
      .value("int8", CodeType::kInt8)
      .value("iq4", CodeType::kIq4)
      .value("fp4", CodeType::kFp4)
      .value("fp8", CodeType::kFp8);
  nb::enum_<FactorType>(module, "FactorType")
      .value("int8", FactorType::kInt8)
      .value("uint8", FactorType::kUint8)
      .value("float8_e4m3fn", FactorType::kE4M3)
      .value("float8_e8m0fnu", FactorType::kE8M0)
      .value("float16", FactorType::kFloat16)
      .value("bfloat16", FactorType::kBFloat16)
      .value("float32", FactorType::kFloat32);
  nb::class_<Matrix>(module, "Matrix").def_prop_ro("num_bytes", &Matrix::num_bytes);
  module.def("dense_matrix", pack_matrix, "processor"_a, "parts"_a, "format"_a, "gated"_a = false,
             "scales"_a = std::vector<float>());
  nb::class_<CodeMatrix, Matrix>(module, "CodeMatrix")
      .def("__init__", make_code_matrix)
      .def("fill", fill);
}

}  // namespace stanchion
