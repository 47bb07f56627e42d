// Collectives under `--world-size`, where only one rank runs. What a peer would have sent is unknown.
// Zeros would fail the checks that ranks make on each other, so each peer seems to hold what this rank holds.
#pragma once

#include <cstdlib>
#include <cstring>
#include <vector>

#include "emulator.h"
#include "reduction.h"

namespace emulator::absent {

inline bool are_peers_absent() { return getenv("MEMLEAK_EMULATOR_WORLD"); }

inline int leave_unknown(void* out, size_t size) {
  note(Note::Inherited, "");
  return set_unknown(out, size, true), 0;
}

// `in` is null where this rank has nothing of the kind.
inline int receive(void* out, const void* in, size_t size) {
  if (in != out) in && may_copy(size) ? void(memmove(out, in, size)) : clear(out, size);
  return leave_unknown(out, size);
}

inline int gather(char* out, const void* in, size_t size, int ranks) {
  if (!may_copy(size * ranks)) return receive(out, nullptr, size * ranks);
  for (int peer = 0; peer < ranks; ++peer) memmove(out + peer * size, in, size);
  return leave_unknown(out, size * ranks);
}

inline int reduce(void* out, const char* in, size_t count, int type, int reduction, int ranks) {
  const ElementType& element = kElementTypes[type];
  size_t size = count * element.bytes;
  bool changes = (reduction == kSum || reduction == kProduct) && element.reduce;
  if (!in || !changes || !may_copy(size * ranks)) return receive(out, in, size);
  element.reduce(out, std::vector(ranks, in), count, reduction);
  return leave_unknown(out, size);
}

}  // namespace emulator::absent
