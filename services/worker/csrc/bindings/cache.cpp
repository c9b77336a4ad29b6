// The pool, and the storages in it.
#include "attention.h"
#include "bindings/module.h"
#include "latent_attention.h"

namespace stanchion {
namespace {

LayerGroup read_group(nb::handle given, int table, int block_size, Format format) {
  LayerGroup group = {
      .shape = {field<int>(given, "num_layers"), field<int>(given, "num_kv_heads"),
                field<int>(given, "head_size"), block_size, format},
      .num_heads = field<int>(given, "num_heads"),
      .rope_frequencies = field<std::vector<float>>(given, "rope_frequencies"),
      .rope_gain = field<float>(given, "rope_gain"),
      .custom_scale = field<std::optional<float>>(given, "custom_scale"),
      .score_cap = field<std::optional<float>>(given, "score_cap"),
      .rope_axes = field<std::vector<int>>(given, "rope_axes"),
      .sees_ahead = field<bool>(given, "sees_ahead"),
      .cross_length = field<std::optional<int>>(given, "cross_length"),
      .table = table,
  };
  if (nb::object x = given.attr("sharpening"); !x.is_none()) {
    group.sharpening = {field<double>(x, "strength"), field<int>(x, "period"),
                        field<int>(x, "lead")};
  }
  if (nb::object x = given.attr("window"); !x.is_none()) {
    group.window = {field<int>(x, "size"), field<bool>(x, "is_fixed")};
  }
  return group;
}

std::shared_ptr<GroupStorage> group_storage(SharedProcessor processor, nb::handle given, int table,
                                            int block_size, Format format, bool rounds_weights) {
  LayerGroup group = read_group(given, table, block_size, format);
  group.rounds_weights = rounds_weights;
  if (given.attr("latent_size").is_none())
    return std::make_shared<PagedAttention>(processor, group);
  std::optional<IndexerSpec> indexer;
  if (nb::object x = given.attr("indexer"); !x.is_none()) {
    indexer = {field<int>(x, "num_heads"), field<int>(x, "head_size"), field<int>(x, "num_picked")};
  }
  return std::make_shared<PagedLatents>(processor, group, indexer);
}

void fill(PagedAttention& storage, int layer, const Step::Blocks& table,
          const nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>& rows) {
  storage.fill(layer, table, rows.data(), int(rows.shape(0)), int(rows.shape(1)));
}

auto view_of(SharedPool& pool) {
  return nb::ndarray<nb::numpy, uint8_t>(
      pool.block(0), {size_t(pool.num_blocks()), pool.block_bytes()}, nb::find(pool));
}

}  // namespace

void bind_cache(nb::module_& module) {
  nb::class_<SharedPool>(module, "SharedPool")
      .def(nb::init<SharedProcessor, size_t, int>(), "processor"_a, "block_bytes"_a, "num_blocks"_a)
      .def("view", view_of)
      .def("copy_blocks", &SharedPool::copy_blocks, "step"_a, WithoutGil());
  nb::class_<StateStorage>(module, "StateStorage")
      .def(nb::init<int, size_t, size_t>(), "block"_a, "offset"_a, "size"_a)
      .def("place_in", &StateStorage::place_in, "pool"_a);
  nb::class_<GroupStorage>(module, "GroupStorage")
      .def_prop_ro("block_bytes", &GroupStorage::block_bytes)
      .def("allocate", &GroupStorage::allocate, "num_blocks"_a)
      .def("place_in", &GroupStorage::place_in, "pool"_a)
      .def("begin", &GroupStorage::begin, "step"_a, WithoutGil());
  nb::class_<PagedAttention, GroupStorage>(module, "PagedAttention")
      .def("fill", fill, "layer"_a, "block_table"_a, "rows"_a, WithoutGil());
  nb::class_<PagedLatents, GroupStorage>(module, "PagedLatents");
  module.def("group_storage", group_storage);
}

}  // namespace stanchion
