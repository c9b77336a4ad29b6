// The single-threaded inner loops, as one table of functions per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/code_layout.h"

namespace stanchion {

// `kW8A8` is int8 as a checkpoint gave it, and so without the transform that `kInt8` has.
// `kBFloat16Dot` is bfloat16 whose activations are each rounded to a sum of two of that type.
enum class Format { kFloat32, kBFloat16, kFloat16, kInt8, kW8A8, kBFloat16Dot, kInt16 };
inline constexpr int kNumFormats = int(Format::kInt16);  // which has kernels of its own

enum class Activation { kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kSigmoid };
inline constexpr int kNumActivations = 6;

// What a gated product makes of a gate `g` and a value `u`: `activation(g) * u`, unless it has a
// limit, and then what `ClampedSwiglu` in stanchion_worker/operations.py describes.
struct Gating {
  Activation activation = Activation::kSilu;
  bool has_limit = false;
  float limit = 0;
  float sharpness = 0;
};

// Rows of activations and of weights are stored padded to a multiple of this many values.
inline constexpr int kRowUnit = 64;
inline constexpr int kMaxPanelWidth = 48;

// The integer formats give activations one scale per group of this many inputs.
inline constexpr int kInt16Group = 128;
inline constexpr int kInt8Group = 64;
// No int16 group, of weights or of activations, is longer than this as a vector. By the
// Cauchy-Schwarz inequality the dot product of two then fits in 32 bits, rounding included.
inline constexpr float kInt16MaxNorm = 46000;
inline constexpr int kInt16Max = 16383;  // in a product, which may add a weight to an activation

inline constexpr int kPageTokens = 16;   // the unit of the KV cache's layout
inline constexpr int kSpanTokens = 256;  // the unit of attention's summation order
inline constexpr int kLogitBlock = 64;   // the unit in which the sampler skips tokens
inline constexpr int kSpanPages = kSpanTokens / kPageTokens;

struct Interval {
  int begin, end;
};

// A few rows of activations, to be packed as a tile.
struct TileRows {
  const float* x;
  size_t stride;
  int count, width;
  const CodeLayout* layout;  // if the weights are codes
  const float* factors;      // by input, if the weights are int16
  Interval part;             // the rows to pack now: all, unless `ProductKernels::packs_parts`
};

// A few rows of activations times one panel of weights, or several neighbouring ones.
struct TileProduct {
  const std::byte* tile;  // as `pack_tile` wrote it
  int num_rows;
  const std::byte* panel;
  int num_panels;  // if several, they times the rows are at most `ProductKernels::row_panels`
  // If so, the task is one vector of the panel's columns. See `ProductKernels::strip_rows`.
  bool is_one_strip = false;
  int only_strip = 0;
  int num_inputs;            // padded
  const CodeLayout* layout;  // if the weights are codes
  // Of the panel's columns. `scales` is given for all but the float formats, `bias` may be null.
  const float* scales;
  const float* bias;
  const Gating* gating;   // if not null, the panel's first half gates its second half
  const float* residual;  // may be null; strided as `out` is
  // May be null. Adapters' terms, by output. Those of a gated panel's second half lie further on.
  const float* updates = nullptr;
  int updates_stride = 0, second_updates = 0;
  float* out;
  size_t out_stride;
  // A panel is multiplied by `num_tiles` tiles in turn, and each requests its part of the next.
  const std::byte* next_panel;
  int tile_index;
  int num_tiles;
};

struct ProductKernels {
  int max_tile_rows;
  int row_panels;                                       // how many a lone row can take at once
  void (*pack_tile)(const TileRows&, std::byte* tile);  // of `packed_row_bytes` for each row
  size_t (*packed_row_bytes)(int num_inputs);
  void (*multiply)(const TileProduct&);
  int lane_bytes = 4;        // of one column, that lie together in a dense panel
  bool packs_parts = false;  // several threads can pack one tile
  int strip_rows = 0;        // up to this many rows can take an ungated panel strip by strip
};

inline constexpr int kStripOutputs = 16;  // the unit of an adapter's layout

// Some rows times one of an adapter's matrices. See kernels/low_rank.h.
struct StripProduct {
  const float* x;
  size_t x_stride;
  const int* rows;  // of `x` and of `out`
  int num_rows;
  const std::byte* strips;
  int num_inputs, num_outputs;
  float gain;
  float* out;
  size_t out_stride;
};

// See kernels/int16_layout.h.
struct Int16Layout {
  int bits;
  ProductKernels plain, paired;  // with equal results; see `Processor::pairs_products`
  void (*pack_strip)(const int16_t* columns, int num_inputs, std::byte* strip);
  void (*read_column)(const std::byte* strip, int num_inputs, int column, float* out);
};

struct Int16Kernels {
  Int16Layout in_16_bits, in_12_bits;
  // See kernels/int16_rounding.h.
  bool (*survey_output)(const float* weights, int num_inputs, float* sums);
  float (*round_output)(const float* weights, const float* factors, int num_inputs, int16_t* out);
};

// For one type of code.
struct CodeKernels {
  ProductKernels by_16, by_32;  // by the size of a group
  ProductKernels in_float32;
  void (*read_column)(const CodeLayout&, const std::byte* panel, int column, float* out);
};

// Attention over some keys: `head_size` sums of weighted values follow this header.
struct alignas(64) Partial {
  float max_score;
  float total_weight;
};

// The query heads that share a KV head, for consecutive tokens, against one span of keys.
struct SpanAttention {
  const float* queries;  // [num_rows, head_size], prepared; 2^score is a key's weight
  int num_rows;
  int rows_per_token;
  // By token, the slots of the span that it sees, which may be none. Neither end ever falls.
  const Interval* visible;
  float score_cap;      // 0 for none
  bool rounds_weights;  // to int16, where the pages are integers and that is faster
  int head_size;
  const std::byte* const* pages;       // `kSpanPages`, all readable
  const std::byte* const* next_pages;  // as many, of the span that is likely to follow
  std::byte* partials;                 // one per row
};

struct AttentionKernels {
  void (*store)(const float* key, const float* value, int head_size, std::byte* page, int slot);
  void (*prepare_query)(float* query, int head_size);
  void (*attend)(const SpanAttention&);
  // The rows are one token's. Writes `kSpanTokens` sums over them of `weight * relu(score)`.
  void (*rate)(const SpanAttention&, const float* weights, float* merits);
  // See kernels/latents.h.
  void (*store_latent)(const float* latent, int size, std::byte* entry);
  void (*unfold_latent)(const std::byte* entry, int size, std::byte* page, int slot);
};

inline constexpr int kQueryTile = 6;  // queries that `attend_to_all` takes at a time
inline constexpr int kHeadUnit = 32;  // a multiple of two vectors, in every instruction set

// One head of one sequence, in which a token sees both ways.
struct HeadAttention {
  const float *queries, *keys, *values;  // each [num_tokens, head_size]
  size_t stride;
  int num_tokens, head_size;
  int padded_tokens, padded_size;  // the same two, as multiples of `kHeadUnit`
  int reach;                       // a token sees none that is further away
  const float* rotations;          // [num_tokens, rope_size]
  int rope_size;
  // May be null. Added to the unscaled scores, by distance from -`max_distance` on.
  const float* distance_bias;
  int max_distance;
  float* scratch;  // laid out in kernels/bidirectional_attention.h
  float* out;
  size_t out_stride;
};

// Some channels of one token.
struct TokenConvolution {
  const float* const* inputs;  // by tap
  const float* weights;        // [num_taps, stride]
  size_t stride;
  const float* bias;
  int num_taps, num_channels;
  float* out;
};

inline constexpr int kStripColumns = 32;  // the unit of a recurrent state's layout

// One token's factors in one head's recurrence. See kernels/recurrence.h.
struct Gates {
  float decay, recall, input, output, skip;
};

// Consecutive tokens, for whole strips or the last columns of one head.
struct HeadRecurrence {
  const float *queries, *keys;  // each [num_tokens, key_size]
  const float* values;          // [num_tokens, num_columns]
  size_t stride;
  const Gates* gates;  // by token
  int num_tokens, key_size, num_columns;
  const float* source;  // the state before them
  float* destination;   // and after; it may be the source
  float* out;
  size_t out_stride;
};

struct TowerKernels;  // in kernels/tower_head.h

struct Kernels {
  int lanes() const { return vector_bytes / sizeof(float); }
  int panel_strips() const { return panel_width / lanes(); }

  const char* name;
  int panel_width;
  int vector_bytes;
  int int8_offset;  // added to every int8 weight, where the instruction wants it unsigned
  // In which a checkpoint of each 16-bit type is multiplied by default.
  Format bfloat16_format, float16_format;
  ProductKernels products[kNumFormats];
  const Int16Kernels* int16;
  const CodeKernels* codes;  // by type
  void (*float32_strips)(const StripProduct&);
  void (*float16_strips)(const StripProduct&);
  void (*widen)(const void* values, Format format, int count, float* out);
  void (*spread)(const float* group, int count, float* out);  // see kernels/integers.h

  void (*activations[kNumActivations])(const float* x, int width, float* out);
  void (*gate)(const Gating&, const float* gates, int width, float* values);
  void (*soft_cap)(const float* x, int width, float limit, float* out);
  void (*multiply_values)(const float* x, const float* y, int width, float* out);
  float (*sum_of_squares)(const float* x, int width);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, int width,
                     float epsilon, float* out);
  void (*rms_norm)(const float* x, const float* weight, int width, float epsilon, float* out);
  // Turns the start of a head by `rotation`, which holds `rope_size / 2` cosines and then as many
  // sines, and multiplies it by `gain`. The whole head is multiplied by `scale`.
  void (*rotate)(const float* head, int head_size, const float* rotation, int rope_size, float gain,
                 float scale, float* out);
  AttentionKernels float32_attention;
  AttentionKernels float16_attention;
  AttentionKernels int16_attention;
  AttentionKernels int8_attention;
  void (*merge)(std::byte* partials, const std::byte* later, int num_rows, int head_size);
  // `sink` is one more score, which has no value. Minus infinity changes nothing.
  void (*finish)(const std::byte* partial, int head_size, float sink, float* out);
  void (*attend_to_all)(const HeadAttention&);
  const TowerKernels *exact_tower, *rounded_tower;

  void (*convolve)(const TokenConvolution&);
  void (*delta_rule)(const HeadRecurrence&);
  void (*state_space)(const HeadRecurrence&);

  // Pads with minus infinity to whole blocks. Returns whether every logit is finite.
  bool (*copy_logits)(const float* logits, int count, float* scores);
  void (*apply_mask)(float* scores, const uint32_t* mask, int num_words);
  void (*block_maxima)(const float* scores, int num_blocks, float* maxima);
  // weights = 2^((scores - max) * scale)
  void (*exponentiate)(const float* scores, int num_blocks, float max, float scale, float* weights,
                       float* block_sums);
};

}  // namespace stanchion
