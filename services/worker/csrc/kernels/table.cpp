// Compiled once per instruction set, with STANCHION_ISA naming it.
#include "kernels/activations.h"
#include "kernels/attention.h"
#include "kernels/bidirectional_attention.h"
#include "kernels/elementwise.h"
#include "kernels/logits.h"
#include "kernels/low_rank.h"
#include "kernels/product.h"
#include "kernels/recurrence.h"
#include "kernels/tower_attention.h"
#ifdef STANCHION_HAS_MMLA
#include "kernels/mmla_product.h"
#else
#include "kernels/rounded_product.h"
#endif

namespace stanchion::STANCHION_ISA {

extern const CodeKernels kCodeKernels[kNumCodeTypes];  // in code_table.cpp
extern const Int16Kernels kInt16Kernels;               // in int16_table.cpp

extern constinit const Kernels kKernels = {
    .name = STANCHION_ISA_NAME,
    .panel_width = kPanelWidth,
    .vector_bytes = sizeof(Floats),
    .int8_offset = kInt8Offset,
#ifdef STANCHION_HAS_MMLA
    .bfloat16_format = Format::kBFloat16Dot,
#else
    .bfloat16_format = kHasInt16Products ? Format::kInt16 : Format::kBFloat16,
#endif
    .float16_format = kHasInt16Products ? Format::kInt16 : Format::kFloat16,
    .products = {kProductKernels<FloatProduct<Format::kFloat32>>,
                 kProductKernels<FloatProduct<Format::kBFloat16>>,
                 kProductKernels<FloatProduct<Format::kFloat16>>,
#ifdef STANCHION_HAS_MMLA
                 kMmlaKernels<Int8Mmla<true>>, kMmlaKernels<Int8Mmla<false>>,
                 kMmlaKernels<BFloat16Mmla>},
#else
                 kProductKernels<Int8Product>, kW8A8Kernels, kRoundedBFloat16Kernels},
#endif
    .int16 = &kInt16Kernels,
    .codes = kCodeKernels,
    .float32_strips = multiply_low_rank<float>,
    .float16_strips = multiply_low_rank<uint16_t>,
    .widen = widen,
    .spread = spread,
    .activations = {activate<silu>, activate<gelu>, activate<gelu_tanh>, activate<relu>,
                    activate<relu2>, activate<sigmoid>},
    .gate = gate,
    .soft_cap = soft_cap,
    .multiply_values = multiply_values,
    .sum_of_squares = sum_of_squares,
    .layer_norm = layer_norm,
    .rms_norm = rms_norm,
    .rotate = rotate,
    .float32_attention = kAttentionKernels<FloatPages<float>>,
    .float16_attention = kAttentionKernels<FloatPages<uint16_t>>,
    .int16_attention = kAttentionKernels<Int16Pages>,
    .int8_attention = kAttentionKernels<Int8Pages>,
    .merge = merge,
    .finish = finish,
    .attend_to_all = attend_to_all,
    .exact_tower = &kTowerKernels<Floats>,
    .rounded_tower = kRoundedTowerKernels,
    .convolve = convolve,
    .delta_rule = advance<true>,
    .state_space = advance<false>,
    .copy_logits = copy_logits,
    .apply_mask = apply_mask,
    .block_maxima = block_maxima,
    .exponentiate = exponentiate,
};

}  // namespace stanchion::STANCHION_ISA
