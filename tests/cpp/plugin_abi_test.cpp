// Released plugins hold these numbers and this layout, so none may change.
#include <cstddef>

#include "regard/plugin.h"
#include "support.hpp"

namespace regard::test {
namespace {

template <class Enum>
Names names_up_to(int count) {
  Names names;
  for (int value = 0; value < count; ++value) names.emplace_back(name_of(static_cast<Enum>(value)));
  return names;
}

TEST(PluginAbi, NumbersMeanWhatTheyFirstDid) {
  EXPECT_EQ(names_up_to<DType>(9), (Names{"float64", "float32", "float16", "bfloat16",
                                          "float8_e4m3", "float8_e5m2", "int32", "int64", "bool"}));
  EXPECT_EQ(names_up_to<AttnType>(4),
            (Names{"decoder", "encoder", "encoder_only", "encoder_decoder"}));
  EXPECT_EQ(names_up_to<Feature>(17),
            (Names{"causal_override", "value_size", "mla", "sink", "sparse", "mm_prefix", "window",
                   "softcap", "alibi", "mask", "kv_scale", "padding", "lse", "batch_invariant",
                   "unaligned", "block_mask", "sequence_alibi"}));
}

TEST(PluginAbi, HasEveryFeatureOfTheHost) {
  EXPECT_EQ(known_features().bits(), REGARD_BIT(REGARD_FEATURE_COUNT) - 1);
}

TEST(PluginAbi, EachStructsFirstFieldsStayWhereTheyWere) {
  EXPECT_EQ(offsetof(RegardMessage, capacity), 16U);
  EXPECT_EQ(offsetof(RegardTensor, strides), 56U);
  EXPECT_EQ(offsetof(RegardTensors, lse), 40U);
  EXPECT_EQ(offsetof(RegardSequences, lengths), 48U);
  EXPECT_EQ(offsetof(RegardDevice, product), 24U);
  EXPECT_EQ(offsetof(RegardRequest, v_scales), 176U);
  EXPECT_EQ(offsetof(RegardPlan, description), 24U);
  EXPECT_EQ(offsetof(RegardRun, workspace), 40U);
  EXPECT_EQ(offsetof(RegardSizes, only_powers_of_two), 20U);
  EXPECT_EQ(offsetof(RegardBackend, destroy), 112U);
  EXPECT_EQ(offsetof(RegardBackend, latent_value_sizes), 128U);
  EXPECT_EQ(offsetof(RegardPlatform, synchronize), 88U);
  EXPECT_EQ(offsetof(RegardPlugin, platforms), 56U);
  EXPECT_EQ(offsetof(RegardPlan, schedule_bytes), 32U);
  EXPECT_EQ(offsetof(RegardPreparation, schedule), 32U);
  EXPECT_EQ(offsetof(RegardRun, schedule), 48U);
  EXPECT_EQ(offsetof(RegardBackend, prepare), 136U);
}

}  // namespace
}  // namespace regard::test
