// How layers are grouped, and which pages sliding-window groups keep, at the sizes of real models.
#include <algorithm>
#include <numeric>

#include "check.h"
#include "kv/kv_cache_manager.h"
#include "tensor/alignment.h"

namespace tiercel {
namespace {

constexpr int kChunkTokens = 256;
constexpr HeadShape kHeads{8, 4, 256};
using Tokens = std::vector<int32_t>;

// In Gemma 3, every sixth layer has full attention.
KvCacheLayout plan_gemma3_layout(int layer_count, int window) {
  std::vector<KvLayerSpec> specs;
  for (int layer = 0; layer < layer_count; ++layer)
    specs.push_back({kHeads, layer % 6 == 5 ? 0 : window});
  return plan_decoder_kv_layout(specs);
}

// Returns the first `prefix_length` tokens of one text, then `suffix_length` that depend on
// `variant`.
Tokens make_prompt(int prefix_length, int suffix_length = 0, int variant = 1) {
  Tokens tokens(prefix_length + suffix_length, -variant);
  std::iota(tokens.begin(), tokens.begin() + prefix_length, 0);
  return tokens;
}

// Runs one prompt at a time.
class PrefillDriver {
 public:
  PrefillDriver(const KvCacheLayout& layout, int page_count)
      : manager({layout.groups, page_count, kPageSize, kChunkTokens}) {}

  // Stops after `max_position` tokens. Returns the length of the prefix hit.
  int run_prompt(const Tokens& prompt, int max_position = INT32_MAX) {
    const int length = int(prompt.size());
    SequenceKv kv;
    kv.prompt_length = length;
    const auto hit = manager.match_prefix(0, prompt);
    const int expected_available =
        manager.page_pool().available_count() - manager.count_admission_pages(hit, length);
    manager.start_sequence(kv, hit, prompt);
    CHECK(manager.page_pool().available_count() == expected_available);
    int position = hit.token_count;
    while (position < std::min(length, max_position)) {
      CHECK(manager.allocate_pages(kv, position, length));
      for (const PageTable& table : kv.tables) {
        touched_page_count = std::max(touched_page_count, std::ranges::max(table.pages) + 1);
      }
      position = std::min(length, position + kChunkTokens);
      manager.commit_tokens(kv, std::span(prompt).first(position), true);
    }
    manager.free_pages(kv, std::span(prompt).first(position));
    CHECK(manager.page_pool().available_count() == manager.page_pool().size());
    return hit.token_count;
  }

  KvCacheManager manager;
  int touched_page_count = 0;  // Pages are first used in ascending order.
};

void test_uniform_layers_form_one_group() {
  const KvCacheLayout layout = plan_decoder_kv_layout(std::vector<KvLayerSpec>(32, {kHeads}));
  CHECK(layout.groups.size() == 1 && layout.groups[0].layer_count == 32);
}

void test_groups_of_different_head_shapes_fill_equal_pages() {
  std::vector<KvLayerSpec> specs(8, {{8, 4, 128}, 512});
  specs.insert(specs.end(), 2, {{8, 4, 256}});
  const KvCacheLayout layout = plan_decoder_kv_layout(specs);
  CHECK(layout.groups.size() == 3);
  for (const KvGroupSpec& group : layout.groups)
    CHECK(group.layer_count * group.heads.head_size == 512);
  CHECK(layout.layers[5].group == 1 && layout.layers[5].layer == 1);
}

// The pool is ample, so this counts cached pages as well as those that the sequence holds.
void test_gemma3_touches_under_a_quarter_of_full_attention_memory() {
  constexpr int kLength = 32'000;
  const std::pair<int, int> models[] = {{18, 512}, {26, 512}, {34, 1024}, {48, 1024}, {62, 1024}};
  for (const auto& [layer_count, window] : models) {
    const KvCacheLayout layout = plan_gemma3_layout(layer_count, window);
    const int layers_per_page =
        std::ranges::max(layout.groups, {}, &KvGroupSpec::layer_count).layer_count;
    PrefillDriver driver(layout, 10'000);
    driver.run_prompt(make_prompt(kLength));
    CHECK(4 * driver.touched_page_count * layers_per_page < kLength / kPageSize * layer_count);
    // A later turn, and another question about the same document.
    CHECK(driver.run_prompt(make_prompt(kLength, 300)) == kLength);
    CHECK(driver.run_prompt(make_prompt(kLength - 1000, 50)) == kLength - 1000);
  }
}

void test_branch_far_from_prompt_end_hits_from_its_second_use() {
  PrefillDriver driver(plan_gemma3_layout(26, 512), 10'000);
  CHECK(driver.run_prompt(make_prompt(3000, 5000, 1)) == 0);
  CHECK(driver.run_prompt(make_prompt(3000, 5000, 2)) == 0);
  CHECK(driver.run_prompt(make_prompt(3000, 5000, 3)) > 3000 - kPageSize);
}

void test_interrupted_prefill_resumes() {
  PrefillDriver driver(plan_gemma3_layout(26, 512), 10'000);
  driver.run_prompt(make_prompt(20'000), 20 * kChunkTokens);
  CHECK(driver.run_prompt(make_prompt(20'000)) == 20 * kChunkTokens);
}

// Every layer has a window, so no page is left at the root of the tree.
void test_eviction_deletes_tree_nodes() {
  constexpr int kLength = 100 * kPageSize;
  const KvCacheLayout layout = plan_decoder_kv_layout(std::vector<KvLayerSpec>(4, {kHeads, 100}));
  PrefillDriver driver(layout,
                       count_required_pages(layout.groups, kPageSize, kChunkTokens, kLength));
  for (int variant = 1; variant <= 20; ++variant) {
    CHECK(driver.run_prompt(make_prompt(0, kLength, variant)) == 0);
    CHECK(driver.run_prompt(make_prompt(0, kLength, variant)) == kLength);
    CHECK(driver.manager.prefix_cache().node_count() == 100);
  }
}

}  // namespace
}  // namespace tiercel

int main() {
  using namespace tiercel;
  test_uniform_layers_form_one_group();
  test_groups_of_different_head_shapes_fill_equal_pages();
  test_gemma3_touches_under_a_quarter_of_full_attention_memory();
  test_branch_far_from_prompt_end_hits_from_its_second_use();
  test_interrupted_prefill_resumes();
  test_eviction_deletes_tree_nodes();
}
