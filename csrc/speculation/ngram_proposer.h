// Drafts the tokens that followed an earlier occurrence of a sequence's last tokens.
#pragma once

#include "speculation/draft_proposer.h"

namespace tiercel {

class NgramProposer final : public DraftProposer {
 public:
  std::vector<int32_t> propose_drafts(const ScheduledChunk&, const DraftContext&) override;
  float estimate_acceptance(const ScheduledChunk&, const DraftContext&) override;

 private:
  struct State;
};

}  // namespace tiercel
