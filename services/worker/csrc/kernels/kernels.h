// The single-threaded inner loops, as one table of functions per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stanchion {

// `kW8A8` is int8 as a checkpoint gave it, and so without the transform that `kInt8` has.
enum class Format { kFloat32, kBFloat16, kFloat16, kInt16, kInt8, kW8A8 };
inline constexpr int kNumFormats = 6;

enum class Activation { kSilu, kGelu, kGeluTanh, kRelu, kRelu2 };
inline constexpr int kNumActivations = 5;

// Rows of activations and of weights are stored padded to a multiple of this many values.
inline constexpr int kRowUnit = 64;
inline constexpr int kMaxPanelWidth = 48;

// The integer formats give activations one scale per group of this many inputs.
inline constexpr int kInt16Group = 128;
inline constexpr int kInt8Group = 64;
// No int16 group, of weights or of activations, is longer than this as a vector. By the
// Cauchy-Schwarz inequality the dot product of two then fits in 32 bits, rounding included.
inline constexpr float kInt16MaxNorm = 46000;

inline constexpr int kPageTokens = 16;   // the unit of the KV cache's layout
inline constexpr int kSpanTokens = 256;  // the unit of attention's summation order
inline constexpr int kLogitBlock = 64;   // the unit in which the sampler skips tokens
inline constexpr int kSpanPages = kSpanTokens / kPageTokens;

// A few rows of activations times one panel of weights.
struct TileProduct {
  const std::byte* tile;  // as `pack_tile` wrote it
  int num_rows;
  const std::byte* panel;
  int num_inputs;  // padded
  // Of the panel's columns. `scales` is given for the integer formats, `bias` may be null.
  const float* scales;
  const float* bias;
  bool gated;             // the panel's first half gates its second half
  const float* residual;  // may be null; strided as `out` is
  float* out;
  size_t out_stride;
  // A panel is multiplied by `num_tiles` tiles in turn, and each requests its part of the next.
  const std::byte* next_panel;
  int tile_index;
  int num_tiles;
};

struct ProductKernels {
  int max_tile_rows;
  // Fills `num_rows * packed_row_bytes(...)` bytes from rows of `width` values.
  void (*pack_tile)(const float* x, size_t stride, int num_rows, int width, std::byte* tile);
  size_t (*packed_row_bytes)(int num_inputs);
  void (*multiply)(const TileProduct&);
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
  int num_visible;  // to the first token, at least 1; each later token sees one more
  // Of those, how many a sliding window has left behind. It too grows by one, from any sign.
  int num_hidden = -kSpanTokens;
  int head_size;
  const std::byte* const* pages;       // `kSpanPages`, all readable
  const std::byte* const* next_pages;  // as many, of the span that is likely to follow
  std::byte* partials;                 // one per row
};

struct AttentionKernels {
  void (*store)(const float* key, const float* value, int head_size, std::byte* page, int slot);
  void (*prepare_query)(float* query, int head_size);
  void (*attend)(const SpanAttention&);
  // See kernels/latents.h.
  void (*store_latent)(const float* latent, int size, std::byte* entry);
  void (*unfold_latent)(const std::byte* entry, int size, std::byte* page, int slot);
};

inline constexpr int kQueryTile = 6;  // queries that `attend_to_all` takes at a time
inline constexpr int kHeadUnit = 32;  // a multiple of two vectors, in every instruction set

// One head of one sequence, in which every token sees every other.
struct HeadAttention {
  const float *queries, *keys, *values;  // each [num_tokens, head_size]
  size_t stride;
  int num_tokens, head_size;
  int padded_tokens, padded_size;  // the same two, as multiples of `kHeadUnit`
  float* scratch;                  // laid out in kernels/bidirectional_attention.h
  float* out;
  size_t out_stride;
};

struct Kernels {
  const char* name;
  int panel_width;
  int int8_offset;  // added to every int8 weight, where the instruction wants it unsigned
  ProductKernels products[kNumFormats];
  void (*widen)(const void* values, Format format, int count, float* out);
  void (*spread)(const float* group, int count, float* out);  // see kernels/integers.h

  void (*activations[kNumActivations])(const float* x, int width, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, int width,
                     float epsilon, float* out);
  void (*rms_norm)(const float* x, const float* weight, int width, float epsilon, float* out);
  // `rotation` holds `head_size / 2` cosines and then as many sines.
  void (*rotate)(const float* head, const float* rotation, int head_size, float scale, float* out);
  AttentionKernels float32_attention;
  AttentionKernels float16_attention;
  AttentionKernels int16_attention;
  void (*merge)(std::byte* partials, const std::byte* later, int num_rows, int head_size);
  void (*finish)(const std::byte* partial, int head_size, float* out);
  void (*attend_to_all)(const HeadAttention&);

  // Pads with minus infinity to whole blocks. Returns whether every logit is finite.
  bool (*copy_logits)(const float* logits, int count, float* scores);
  void (*apply_mask)(float* scores, const uint32_t* mask, int num_words);
  void (*block_maxima)(const float* scores, int num_blocks, float* maxima);
  // weights = 2^((scores - max) * scale)
  void (*exponentiate)(const float* scores, int num_blocks, float max, float scale, float* weights,
                       float* block_sums);
};

}  // namespace stanchion
