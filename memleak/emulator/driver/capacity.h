// How much of each card is taken.
#pragma once

#include <cstddef>

namespace emulator {

// Returns whether the card had room. Call `end_request` once all that one request needs has been taken.
bool take(int device, size_t size);
void end_request();
void give_back(int device, size_t size);
size_t free_bytes(int device);

// Takes the room that `fit` leaves for an NCCL communicator's buffers. It stays taken.
void take_for_communicator(int device);

// Reads the card from the environment again.
void reread_card();

}  // namespace emulator
