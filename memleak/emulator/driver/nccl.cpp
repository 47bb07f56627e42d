// NCCL's collectives, with real values. Each is complete when its call, or its group, returns.
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "absent_peers.h"
#include "capacity.h"
#include "emulator.h"
#include "reduction.h"
#include "transport.h"

using namespace emulator;

namespace {

constexpr int kSystemError = 2, kInvalidUsage = 5, kRemoteError = 6;

struct UniqueId {
  char text[128];
};

// What each rank multiplies its part by, in a sum that ncclRedOpCreatePreMulSum has made.
struct Factor {
  char bytes[8];
  const void* on_card;  // if it is read only when the sum is made
};

// A call that waits on its sockets keeps it alive, so that another thread may abort it meanwhile.
struct Communicator {
  std::string name;
  int rank;
  std::vector<int> sockets;
  int splits = 0;
  int loop[2] = {-1, -1};  // for what a rank sends to itself
  bool is_alone = false;   // its other ranks do not run
  std::map<int, Factor> factors;  // by the number of the reduction
  std::shared_ptr<Communicator> self;

  int size() const { return sockets.size(); }
  ~Communicator() {
    for (int socket : sockets) close(socket);
    for (int socket : loop) close(socket);
  }
};

// The calls of this thread since its outermost ncclGroupStart.
struct Group {
  int depth = 0;
  std::vector<std::shared_ptr<Communicator>> communicators;
  std::deque<Message> messages;
  std::deque<std::unique_ptr<char[]>> buffers;
  std::vector<std::function<void()>> endings;
  std::map<std::pair<int, size_t>, const void*> unsent;  // to absent peers, by peer and size
};
thread_local Group group;
thread_local int size_of_next_split = 0;

std::mutex owners;

std::shared_ptr<Communicator> hold(Communicator* comm) {
  std::lock_guard guard(owners);
  return comm->self;
}

int release(Communicator* comm) {
  std::shared_ptr<Communicator> last;
  std::lock_guard guard(owners);
  return last.swap(comm->self), 0;
}

// `data` is null where it is unknown.
void send_to(Communicator* comm, int peer, const void* data, size_t size) {
  group.communicators.push_back(hold(comm));
  bool is_known = (data || !size) && !is_unknown(data, size);
  if (is_known && !may_copy(size)) note(Note::Skipped, "an NCCL collective"), is_known = false;
  int socket = peer == comm->rank ? comm->loop[0] : comm->sockets[peer];
  group.messages.push_back({socket, true, static_cast<char*>(const_cast<void*>(data)), size, is_known});
}

// Data arrives beside its place, because a collective may send from the buffer that it fills.
Message& receive_from(Communicator* comm, int peer, size_t size) {
  group.communicators.push_back(hold(comm));
  char* buffer = group.buffers.emplace_back(new char[size]).get();
  return group.messages.emplace_back(
      Message{peer == comm->rank ? comm->loop[1] : comm->sockets[peer], false, buffer, size});
}

void receive_into(Communicator* comm, int peer, void* out, size_t size) {
  group.endings.push_back([&message = receive_from(comm, peer, size), out] {
    message.is_known ? void(memcpy(out, message.data, message.size)) : clear(out, message.size);
    set_unknown(out, message.size, !message.is_known);
  });
}

void receive_reduced(Communicator* comm, void* out, size_t count, int type, int reduction) {
  size_t size = count * kElementTypes[type].bytes;
  std::vector<Message*> messages;
  for (int peer = 0; peer < comm->size(); ++peer) messages.push_back(&receive_from(comm, peer, size));
  group.endings.push_back([=] {
    std::vector<const char*> parts;
    for (Message* message : messages)
      if (message->is_known) parts.push_back(message->data);
    bool is_known = parts.size() == messages.size();
    if (!kElementTypes[type].reduce || reduction > kAverage)
      note(Note::NotComputed, "an NCCL reduction"), is_known = false;
    is_known ? kElementTypes[type].reduce(out, parts, count, reduction) : clear(out, size);
    set_unknown(out, size, !is_known);
  });
}

int finish() {
  if (group.depth) return 0;
  Group ended = std::move(group);
  group = {};
  std::vector<Message*> messages;
  for (Message& message : ended.messages) messages.push_back(&message);
  if (!exchange(messages)) return kRemoteError;
  for (auto& ending : ended.endings) ending();
  return 0;
}

int create(Communicator** out, const std::string& name, int rank, std::vector<int> sockets,
           int device = current_device()) {
  if (sockets.empty()) return kSystemError;
  take_for_communicator(device);
  note(Note::Workspace, "an NCCL communicator");
  *out = new Communicator{name, rank, std::move(sockets)};
  (*out)->self.reset(*out);
  return socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, (*out)->loop) ? kSystemError : 0;
}

int join(Communicator** out, const std::string& name, int rank, int size) {
  if (!absent::are_peers_absent()) return create(out, name, rank, connect_ranks(name, rank, size));
  int error = create(out, name, rank, std::vector(size, -1));
  if (!error) (*out)->is_alone = size > 1;
  return error;
}

size_t bytes(size_t count, int type) { return count * kElementTypes[type].bytes; }

// Returns this rank's part of a reduction, and makes a sum of one that has a factor.
const char* part_of(const char* in, size_t count, int type, int& reduction, Communicator* comm) {
  auto found = comm->factors.find(reduction);
  if (found == comm->factors.end()) return in;
  reduction = kSum;
  const Factor& factor = found->second;
  size_t size = bytes(count, type), each = bytes(1, type);
  if (is_unknown(in, size) || !may_copy(size) || !kElementTypes[type].reduce) return in;  // nor is the sum known
  if (factor.on_card && is_unknown(factor.on_card, each)) return nullptr;
  char* product = group.buffers.emplace_back(new char[size]).get();
  for (size_t at = 0; at < size; at += each) memcpy(product + at, factor.on_card ? factor.on_card : factor.bytes, each);
  return kElementTypes[type].reduce(product, {in, product}, count, kProduct), product;
}

}  // namespace

extern "C" {

int cudaMalloc(void** out, size_t size);
int cudaFree(void* address);

int ncclGetVersion(int* out) { return *out = NCCL_NUMBER, 0; }
const char* ncclGetLastError(void*) { return ""; }
const char* ncclGetErrorString(int error) {
  return error == kRemoteError   ? "another rank has gone"
         : error == kSystemError ? "the ranks could not connect"
                                 : error_text(kNotSupported);
}
int ncclMemAlloc(void** out, size_t size) { return cudaMalloc(out, size) ? 1 : 0; }
int ncclMemFree(void* address) { return cudaFree(address) ? 1 : 0; }

int ncclGetUniqueId(UniqueId* out) {
  unsigned long long random;
  if (getrandom(&random, sizeof random, 0) != sizeof random) return kSystemError;
  *out = {};
  return snprintf(out->text, sizeof out->text, "%llx", random), 0;
}
int ncclCommInitRank(Communicator** out, int size, UniqueId id, int rank) {
  return join(out, id.text, rank, size);
}
int ncclCommInitRankConfig(Communicator** out, int size, UniqueId id, int rank) {
  return ncclCommInitRank(out, size, id, rank);
}
int ncclCommInitRankScalable(Communicator** out, int size, int rank, int, UniqueId* ids) {
  return ncclCommInitRank(out, size, ids[0], rank);
}
int ncclCommInitAll(Communicator** out, int size) {
  std::vector<std::vector<int>> sockets(size, std::vector<int>(size, -1));
  for (int rank = 0; rank < size; ++rank) {
    for (int peer = rank + 1, pair[2]; peer < size; ++peer) {
      if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair)) return kSystemError;
      sockets[rank][peer] = pair[0], sockets[peer][rank] = pair[1];
    }
    if (int error = create(out + rank, "", rank, sockets[rank], rank)) return error;
  }
  return 0;
}

void memleak_emulator_expect_split(int size) { size_of_next_split = size; }

int ncclCommSplit(Communicator* comm, int colour, int key, Communicator** out) {
  *out = nullptr;
  auto held = hold(comm);
  if (comm->is_alone) {  // torch gives the rank in the new group as its key
    int size = std::exchange(size_of_next_split, 0);
    if (colour < 0) return 0;
    return key < size ? join(out, "", key, size) : memleak_emulator_refuse(__func__, kInvalidUsage);
  }
  std::vector<std::array<int, 3>> members(comm->size(), {colour, key, comm->rank});
  const auto own = members[0];
  std::deque<Message> messages;
  std::vector<Message*> pending;
  for (int peer = 0; peer < comm->size(); ++peer)
    for (const auto* member : {&own, const_cast<const std::array<int, 3>*>(&members[peer])})
      if (peer != comm->rank)
        pending.push_back(
            &messages.emplace_back(Message{comm->sockets[peer], member == &own, (char*)member, sizeof own}));
  if (!exchange(pending)) return kRemoteError;
  std::string path = comm->name + "/" + std::to_string(++comm->splits) + "/" + std::to_string(colour);
  std::string name = std::to_string(std::hash<std::string>()(path));
  if (colour < 0) return 0;
  int rank = 0, size = 0;
  for (auto& member : members) size += member[0] == colour, rank += member[0] == colour && member < own;
  return join(out, name, rank, size);
}

int ncclCommAbort(Communicator* comm) {
  for (int socket : comm->sockets) shutdown(socket, SHUT_RDWR);  // which wakes a thread that waits on them
  return release(comm);
}
int ncclCommDestroy(Communicator* comm) { return release(comm); }
int ncclRedOpCreatePreMulSum(int* out, const void* scalar, int type, int is_on_host, Communicator* comm) {
  *out = comm->factors.empty() ? kAverage + 1 : comm->factors.rbegin()->first + 1;
  Factor& factor = comm->factors[*out] = {{}, is_on_host ? nullptr : scalar};
  if (is_on_host) memcpy(factor.bytes, scalar, bytes(1, type));
  return 0;
}
int ncclRedOpDestroy(int reduction, Communicator* comm) { return comm->factors.erase(reduction), 0; }
int ncclCommCount(Communicator* comm, int* out) { return *out = comm->size(), 0; }
int ncclCommUserRank(Communicator* comm, int* out) { return *out = comm->rank, 0; }
int ncclCommGetAsyncError(Communicator*, int* out) { return *out = 0, 0; }
int ncclGroupStart() { return ++group.depth, 0; }
int ncclGroupEnd() { return group.depth ? (--group.depth, finish()) : kInvalidUsage; }

int ncclSend(const void* in, size_t count, int type, int peer, Communicator* comm) {
  if (comm->is_alone && peer != comm->rank) return group.unsent[{peer, bytes(count, type)}] = in, finish();
  return send_to(comm, peer, in, bytes(count, type)), finish();
}
int ncclRecv(void* out, size_t count, int type, int peer, Communicator* comm) {
  if (comm->is_alone && peer != comm->rank) {  // it sends back what it was sent in this group
    size_t size = bytes(count, type);
    absent::receive(out, group.unsent[{peer, size}], size);
    return finish();
  }
  return receive_into(comm, peer, out, bytes(count, type)), finish();
}
int ncclBroadcast(const void* in, void* out, size_t count, int type, int root, Communicator* comm) {
  if (comm->is_alone && comm->rank != root) return absent::receive(out, out, bytes(count, type));
  if (comm->is_alone && in == out) return 0;
  for (int peer = 0; comm->rank == root && peer < comm->size(); ++peer)
    if (!comm->is_alone || peer == root) send_to(comm, peer, in, bytes(count, type));
  return ncclRecv(out, count, type, root, comm);
}
int ncclBcast(void* buffer, size_t count, int type, int root, Communicator* comm) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm);
}
int ncclReduce(const char* in, void* out, size_t count, int type, int reduction, int root,
               Communicator* comm) {
  in = part_of(in, count, type, reduction, comm);
  if (comm->is_alone && comm->rank == root) absent::reduce(out, in, count, type, reduction, comm->size());
  if (comm->is_alone) return finish();
  send_to(comm, root, in, bytes(count, type));
  if (comm->rank == root) receive_reduced(comm, out, count, type, reduction);
  return finish();
}
int ncclAllReduce(const char* in, void* out, size_t count, int type, int reduction, Communicator* comm) {
  in = part_of(in, count, type, reduction, comm);
  if (comm->is_alone) return absent::reduce(out, in, count, type, reduction, comm->size()), finish();
  for (int peer = 0; peer < comm->size(); ++peer) send_to(comm, peer, in, bytes(count, type));
  return receive_reduced(comm, out, count, type, reduction), finish();
}
int ncclReduceScatter(const char* in, void* out, size_t count, int type, int reduction, Communicator* comm) {
  size_t size = bytes(count, type);
  int plain = reduction;
  auto part_for = [&](int peer) { return part_of(in + peer * size, count, type, plain = reduction, comm); };
  if (comm->is_alone) {
    const char* own = part_for(comm->rank);
    return absent::reduce(out, own, count, type, plain, comm->size()), finish();
  }
  for (int peer = 0; peer < comm->size(); ++peer) send_to(comm, peer, part_for(peer), size);
  return receive_reduced(comm, out, count, type, plain), finish();
}
int ncclAllGather(const void* in, char* out, size_t count, int type, Communicator* comm) {
  size_t size = bytes(count, type);
  if (comm->is_alone) return absent::gather(out, in, size, comm->size());
  for (int peer = 0; peer < comm->size(); ++peer)
    send_to(comm, peer, in, size), receive_into(comm, peer, out + peer * size, size);
  return finish();
}
int ncclAlltoAll(const char* in, char* out, size_t count, int type, Communicator* comm) {
  size_t size = bytes(count, type);
  if (comm->is_alone) return absent::receive(out, in, size * comm->size());
  for (int peer = 0; peer < comm->size(); ++peer)
    send_to(comm, peer, in + peer * size, size), receive_into(comm, peer, out + peer * size, size);
  return finish();
}
int ncclGather(const void* in, char* out, size_t count, int type, int root, Communicator* comm) {
  size_t size = bytes(count, type);
  if (comm->is_alone) return comm->rank == root ? absent::gather(out, in, size, comm->size()) : 0;
  send_to(comm, root, in, size);
  for (int peer = 0; comm->rank == root && peer < comm->size(); ++peer)
    receive_into(comm, peer, out + peer * size, size);
  return finish();
}
}
