// What tests can ask of the emulator.
#pragma once

#include <cstdint>

extern "C" {

// Later launches take their orders from this.
void emulator_seed(uint64_t seed);

// Launches of the variant with this index then run `kernel`, or their own again if that is null.
void emulator_substitute(int variant, const void* kernel);
}
