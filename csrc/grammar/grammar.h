// A GrammarMatcher over a token-level parser, which also drafts the tokens that a grammar forces.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "grammar/grammar_matcher.h"

namespace tiercel {

// The bytes of each token, by token ID. Those of a special token start with 0xFF.
using TokenBytes = std::vector<std::string>;

// A parser's state after some tokens. One thread uses it at a time, and any thread may destroy it.
class TokenParser {
 public:
  virtual ~TokenParser() = default;

  virtual std::unique_ptr<TokenParser> clone() const = 0;

  // Undoes the last `rollback_count` tokens and consumes `tokens`. Then it writes the allowed
  // tokens to `bitmask`, unless that is empty. Throws std::runtime_error, after which it is
  // unusable.
  virtual void advance(size_t rollback_count, std::span<const int32_t> tokens,
                       std::span<uint32_t> bitmask) = 0;
};

// A compiled grammar. Any number of sequences, on any threads, can create a matcher from it.
class Grammar {
 public:
  // `parser` has consumed no token. Throws std::invalid_argument if it fails on the first bitmask.
  Grammar(std::shared_ptr<const TokenBytes>, std::unique_ptr<TokenParser> parser);

  std::unique_ptr<GrammarMatcher> create_matcher() const;

 private:
  class Matcher;
  std::shared_ptr<const TokenBytes> token_bytes_;
  std::shared_ptr<TokenParser> parser_;
  std::vector<uint32_t> first_bitmask_;
  bool supports_rollback_ = true;
};

}  // namespace tiercel
