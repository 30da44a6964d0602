#include "kv/prefix_cache.h"

#include <algorithm>
#include <utility>

namespace tiercel {

int count_common_prefix(std::span<const int32_t> a, std::span<const int32_t> b) {
  return int(std::ranges::mismatch(a, b).in1 - a.begin());
}

PrefixCache::Match PrefixCache::match_prefix(uint64_t cache_namespace,
                                             std::span<const int32_t> tokens) const {
  Match match;
  for (Key key{cache_namespace, 0, {}};;) {
    const auto rest = tokens.subspan(match.token_count);
    key.tokens.assign(rest.begin(), rest.begin() + std::min<size_t>(rest.size(), page_size_));
    Node* best_child = nullptr;
    int best_count = 0;
    const auto consider_entry = [&](const Key& other, Node* node) {
      if (other.cache_namespace != cache_namespace || other.parent_id != key.parent_id) return;
      const int count = count_common_prefix(key.tokens, other.tokens);
      if (count <= best_count) return;
      best_child = node;
      best_count = count;
    };
    // In sorted order, the longest match is adjacent to where the key would be inserted.
    auto entry = nodes_.lower_bound(key);
    if (entry != nodes_.end()) consider_entry(entry->first, entry->second.get());
    if (entry != nodes_.begin()) {
      --entry;
      consider_entry(entry->first, entry->second.get());
    }
    if (best_child) match.nodes.push_back(best_child);
    match.token_count += best_count;
    if (best_count < page_size_) return match;
    key.parent_id = best_child->id_;
  }
}

PrefixCache::Node* PrefixCache::acquire_node(uint64_t cache_namespace, Node* parent,
                                             std::span<const int32_t> tokens) {
  const auto [entry, is_new] = nodes_.try_emplace(
      {cache_namespace, parent ? parent->id_ : 0, {tokens.begin(), tokens.end()}});
  std::unique_ptr<Node>& node = entry->second;
  if (is_new) {
    node = std::make_unique<Node>();
    node->id_ = ++last_node_id_;
    node->key_ = &entry->first;
    node->parent_ = parent;
    node->pages_.assign(group_count_, kNoPage);
    if (parent) retain_node(parent);
  }
  retain_node(node.get());
  return node.get();
}

void PrefixCache::release_node(Node* node) {
  while (node && --node->ref_count_ == 0) {
    const auto entry = nodes_.find(*node->key_);
    node = node->parent_;
    nodes_.erase(entry);
  }
}

int32_t PrefixCache::attach_page(Node* node, int group, int32_t page) {
  detach_page(page);
  if (node->pages_[group] == kNoPage) {
    node->pages_[group] = page;
    attachments_[page] = {node, group};
    retain_node(node);
  }
  return node->pages_[group];
}

void PrefixCache::detach_page(int32_t page) {
  const auto [node, group] = std::exchange(attachments_[page], {});
  if (!node) return;
  node->pages_[group] = kNoPage;
  release_node(node);
}

}  // namespace tiercel
