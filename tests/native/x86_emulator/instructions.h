// Scalar versions of x86 instructions, which follow their pseudocode in Intel's manual. Where the
// processor would raise an exception, they exit the process.
#pragma once

#include <cstddef>

namespace x86_emulator {

// Each operand points to `lane_count` 32-bit lanes, and `sums` is updated in place.
void run_vpdpbusd(void* sums, const void* unsigned_bytes, const void* signed_bytes, int lane_count);
void run_vdpbf16ps(void* sums, const void* a, const void* b, int lane_count);

// As on the processor, each thread has its own tiles and configuration.
void run_ldtilecfg(const void* config);
void run_sttilecfg(void* config);
void run_tilerelease();
void run_tilezero(int tile);
void run_tileloadd(int tile, const void* base, size_t stride);
void run_tilestored(int tile, void* base, size_t stride);
void run_tdpbsud(int sums, int a, int b);
void run_tdpbusd(int sums, int a, int b);
void run_tdpbf16ps(int sums, int a, int b);

}  // namespace x86_emulator
