// Finds the pages that already hold the KV of a sequence's first tokens.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "kv/kv_cache_layout.h"

namespace tiercel {

// A tree with a node for each page of tokens. It is keyed by the tokens themselves, so there is no
// hash to collide. A node may have a page in any of the cache groups, or in none: a sliding window
// frees a node's page while its descendants are still in use.
//
// It does not keep a page from being evicted; KvCacheManager detaches the pages that it reuses.
class PrefixCache {
  struct Key {
    uint64_t cache_namespace;     // Sequences in different namespaces never share a page.
    uint64_t parent_id;           // 0 at the start of a sequence
    std::vector<int32_t> tokens;  // a full page of them, or fewer in a leaf
    auto operator<=>(const Key&) const = default;
  };

 public:
  class Node {
   public:
    int32_t get_page(int group) const { return pages_[group]; }  // or kNoPage

   private:
    friend PrefixCache;
    uint64_t id_;
    const Key* key_;
    Node* parent_;
    std::vector<int32_t> pages_;  // by group
    int ref_count_ = 0;           // from children, attached pages and sequences
  };

  // `token_count` tokens match the path `nodes`, whose last node may match only in part.
  struct Match {
    std::vector<Node*> nodes;
    int token_count = 0;
  };

  PrefixCache(int page_count, int page_size, int group_count)
      : page_size_(page_size), group_count_(group_count), attachments_(page_count) {}

  int node_count() const { return int(nodes_.size()); }

  Match match_prefix(uint64_t cache_namespace, std::span<const int32_t> tokens) const;

  // Returns the child of `parent`, or the root, that has exactly `tokens`, after creating it if
  // needed. The caller owns a reference to it.
  Node* acquire_node(uint64_t cache_namespace, Node* parent, std::span<const int32_t> tokens);

  void retain_node(Node* node) { ++node->ref_count_; }

  // A node is deleted when its last reference is released.
  void release_node(Node*);

  // Detaches `page` from any earlier node, and makes it the page of `node` in `group` unless there
  // is one already. Returns the page that the node then has. The caller must own a reference to
  // `node`.
  int32_t attach_page(Node* node, int group, int32_t page);

  // Does nothing if the page is not attached.
  void detach_page(int32_t page);

  bool contains_page(int32_t page) const { return attachments_[page].node != nullptr; }

 private:
  struct Attachment {
    Node* node = nullptr;
    int group = 0;
  };

  const int page_size_, group_count_;
  std::map<Key, std::unique_ptr<Node>> nodes_;
  std::vector<Attachment> attachments_;  // by page
  uint64_t last_node_id_ = 0;
};

int count_common_prefix(std::span<const int32_t> a, std::span<const int32_t> b);

}  // namespace tiercel
