// The size of keys and values in a GPU's KV cache. It needs no CUDA header.
#pragma once

#include <bit>
#include <cstddef>

#include "kv/kv_cache_layout.h"
#include "tensor/alignment.h"

namespace tiercel::cuda {

constexpr int get_padded_head_size(int head_size) {
  return int(std::bit_ceil(unsigned(pad_width(head_size))));
}

// Returns the number of output columns that fit in a block's registers. A wider head is split into
// slices of this size, each for one block.
constexpr int get_block_columns(int width) { return width < 128 ? width : 128; }

// In a page, each head has its keys and then each slice of its values. fp16_pages.cuh and
// int8_pages.cuh give their layouts.
struct KvFormat {
  int width;  // the padded head size
  bool is_int8;

  // Returns the bytes of a page's keys, or of one slice of its values.
  constexpr int get_item_bytes(int column_count) const {
    return kPageSize * (is_int8 ? column_count + 4 : 2 * column_count);
  }
  constexpr int get_key_bytes() const { return get_item_bytes(width); }
  constexpr int get_slice_bytes() const { return get_item_bytes(get_block_columns(width)); }
  constexpr int get_head_bytes() const {
    return get_key_bytes() + width / get_block_columns(width) * get_slice_bytes();
  }
};

constexpr KvFormat get_kv_format(const HeadShape& shape) {
  return {get_padded_head_size(shape.head_size), !shape.use_16bit_keys};
}

// Returns the bytes that one layer takes in a page.
inline size_t get_kv_layer_bytes(const HeadShape& shape) {
  return size_t(shape.kv_heads) * get_kv_format(shape).get_head_bytes();
}

}  // namespace tiercel::cuda
