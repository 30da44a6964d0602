#include "grammar/grammar.h"

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <utility>

#include "tensor/token.h"

namespace tiercel {
namespace {

using Bitmask = std::vector<uint32_t>;

// A bitmask that allows more tokens than this is assumed not to force any text.
constexpr size_t kMaxForcedCandidates = 64;

bool is_allowed(const Bitmask& bitmask, int32_t token) {
  return bitmask[token / 32] >> token % 32 & 1;
}

// Returns the allowed tokens, or none if there are more than `max_count`.
std::vector<int32_t> list_allowed_tokens(const Bitmask& bitmask, size_t max_count) {
  std::vector<int32_t> tokens;
  for (size_t word = 0; word < bitmask.size(); ++word) {
    for (uint32_t bits = bitmask[word]; bits; bits &= bits - 1) {
      if (tokens.size() == max_count) return {};
      tokens.push_back(int32_t(32 * word + std::countr_zero(bits)));
    }
  }
  return tokens;
}

// Where a grammar forces text, it allows every tokenization of that text, and a model usually
// samples the longest token. Returns the longest allowed token that is a prefix or an extension of
// every other allowed token, or kNoToken.
int32_t find_forced_token(const Bitmask& bitmask, const TokenBytes& token_bytes) {
  const std::vector<int32_t> allowed = list_allowed_tokens(bitmask, kMaxForcedCandidates);
  int32_t longest = kNoToken;
  for (const int32_t token : allowed) {
    const std::string& bytes = token_bytes[token];
    const auto is_compatible = [&](int32_t other) {
      return bytes.starts_with(token_bytes[other]) || token_bytes[other].starts_with(bytes);
    };
    if ((longest == kNoToken || bytes.size() > token_bytes[longest].size()) &&
        std::ranges::all_of(allowed, is_compatible)) {
      longest = token;
    }
  }
  return longest;
}

}  // namespace

Grammar::Grammar(std::shared_ptr<const TokenBytes> token_bytes, std::unique_ptr<TokenParser> parser)
    : token_bytes_(std::move(token_bytes)),
      parser_(std::move(parser)),
      first_bitmask_((token_bytes_->size() + 31) / 32) {
  try {
    parser_->advance(0, {}, first_bitmask_);
  } catch (const std::runtime_error& error) {
    throw std::invalid_argument(error.what());
  }
  // A grammar with `stop=` or `max_tokens=` cannot roll back. llguidance has no query for that, so
  // a copy of the parser attempts it.
  const std::unique_ptr<TokenParser> probe = parser_->clone();
  int32_t token = 0;
  while (token + 1 < int(token_bytes_->size()) && !is_allowed(first_bitmask_, token)) ++token;
  try {
    probe->advance(0, {&token, 1}, {});
    probe->advance(1, {}, {});
  } catch (const std::runtime_error&) {
    supports_rollback_ = false;
  }
}

// Its parser has consumed the sequence's tokens and then the draft tokens.
class Grammar::Matcher final : public GrammarMatcher {
 public:
  explicit Matcher(const Grammar& grammar)
      : token_bytes_(grammar.token_bytes_),
        supports_rollback_(grammar.supports_rollback_),
        parser_(grammar.parser_),
        bitmasks_{grammar.first_bitmask_} {}

  bool supports_drafts() const override { return supports_rollback_; }
  std::span<const int32_t> get_draft_tokens() const override { return draft_tokens_; }
  std::span<const uint32_t> get_bitmask(int draft_count) const override {
    return bitmasks_[draft_count];
  }

  void consume_tokens(std::span<const int32_t> tokens, const DraftHint& hint) override {
    // Cloning is slow and a queued sequence does not need its own parser, so it is deferred to
    // here.
    if (!owns_parser_) parser_ = parser_->clone();
    owns_parser_ = true;
    const size_t accepted_count = std::ranges::mismatch(tokens, draft_tokens_).in1 - tokens.begin();
    const size_t rejected_count = std::exchange(draft_tokens_, {}).size() - accepted_count;
    parser_->advance(rejected_count, tokens.subspan(accepted_count), bitmasks_[0]);
    if (supports_rollback_) prepare_drafts(hint);
  }

 private:
  void prepare_drafts(const DraftHint& hint) {
    for (bool follows_hint = true; int(draft_tokens_.size()) < hint.max_draft_count;) {
      const size_t count = draft_tokens_.size();
      follows_hint = follows_hint && count < hint.likely_tokens.size() &&
                     is_allowed(bitmasks_[count], hint.likely_tokens[count]);
      const int32_t token = follows_hint ? hint.likely_tokens[count]
                                         : find_forced_token(bitmasks_[count], *token_bytes_);
      // A special token may be a stop token, after which there is no bitmask.
      if (token == kNoToken || (*token_bytes_)[token].starts_with('\xff')) return;
      if (bitmasks_.size() == count + 1) bitmasks_.emplace_back(bitmasks_[0].size());
      parser_->advance(0, {&token, 1}, bitmasks_[count + 1]);
      draft_tokens_.push_back(token);
    }
  }

  const std::shared_ptr<const TokenBytes> token_bytes_;
  const bool supports_rollback_;
  std::shared_ptr<TokenParser> parser_;
  bool owns_parser_ = false;
  std::vector<int32_t> draft_tokens_;
  std::vector<Bitmask> bitmasks_;  // by the number of draft tokens before it
};

std::unique_ptr<GrammarMatcher> Grammar::create_matcher() const {
  return std::make_unique<Matcher>(*this);
}

}  // namespace tiercel
