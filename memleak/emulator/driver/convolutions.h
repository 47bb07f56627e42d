// What the rest of the driver has to know about convolutions.
#pragma once

namespace emulator {

// Whether this thread is allocating a convolution's workspace. If that fails, torch takes a smaller one.
// It walks the stack, so ask only when the card is full. It takes none of the driver's locks.
bool is_asking_for_workspace();

// If `cudnn.benchmark` has just run an engine on this thread, gives the time that it is to find.
bool take_engine_time(float* milliseconds);

}  // namespace emulator
