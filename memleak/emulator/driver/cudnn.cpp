// cuDNN's older interface, as far as torch reads anything back. No workspace is modelled here.
#include <algorithm>
#include <vector>

#include "emulator.h"

namespace {

struct Shape {
  int type = 0;
  std::vector<int> sizes, strides;
};

struct Algorithm {  // cudnnConvolutionFwdAlgoPerf_t and its two kin
  int number, status;
  float time;
  size_t memory;
  int is_deterministic, math, reserved[3];
};

int one_algorithm(int* count, Algorithm* out) {
  constexpr int kTorchsDefault = 1;  // in each of the three directions
  *count = 1;
  *out = {kTorchsDefault, 0, 1, 0, 1, 0, {}};
  return 0;
}

// A recurrent network, whose weights torch lays out in one buffer as cuDNN tells it to.
struct Network {
  int cell, directions, type, input, hidden, projected, layers;

  int gates() const { return cell == 2 ? 4 : cell == 3 ? 3 : 1; }             // LSTM, GRU, plain
  size_t element_bytes() const { return type == 0 ? 4 : type == 1 ? 8 : 2; }  // float, double, the halves
  int input_of(int layer) const { return layer < directions ? input : projected * directions; }

  // A layer is its input matrices, its recurrent ones, their biases, then the projection.
  size_t matrix_at(int layer, int index) const {
    return size_t(hidden) *
           (std::min(index, gates()) * input_of(layer) + std::max(index - gates(), 0) * projected);
  }
  size_t bias_at(int layer, int index) const {
    return matrix_at(layer, 2 * gates()) + size_t(index) * hidden;
  }
  size_t layer_at(int layer) const {
    size_t offset = 0, projection = projected == hidden ? 0 : size_t(projected) * hidden;
    for (int earlier = 0; earlier < layer; ++earlier) offset += bias_at(earlier, 2 * gates()) + projection;
    return offset;
  }
};

thread_local void* stream = nullptr;  // torch sets it each time that a thread takes a handle

}  // namespace

extern "C" {

size_t cudnnGetVersion() { return CUDNN_NUMBER; }
size_t cudnnGetCudartVersion() { return CUDA_NUMBER; }
int cudnnGetProperty(int which, int* out) {
  return *out = which == 0   ? CUDNN_NUMBER / 10000
                : which == 1 ? CUDNN_NUMBER / 100 % 100
                             : CUDNN_NUMBER % 100,
         0;
}

int cudnnSetStream(void*, void* given) { return stream = given, 0; }
int cudnnGetStream(void*, void** out) { return *out = stream, 0; }

int cudnnCreateTensorDescriptor(Shape** out) { return *out = new Shape, 0; }
int cudnnDestroyTensorDescriptor(Shape* shape) { return delete shape, 0; }
int cudnnSetTensorNdDescriptor(Shape* shape, int type, int rank, const int* sizes, const int* strides) {
  return *shape = {type, {sizes, sizes + rank}, {strides, strides + rank}}, 0;
}
int cudnnGetTensorNdDescriptor(const Shape* shape, int room, int* type, int* rank, int* sizes, int* strides) {
  *type = shape->type;
  *rank = shape->sizes.size();
  std::copy_n(shape->sizes.begin(), std::min(room, *rank), sizes);
  std::copy_n(shape->strides.begin(), std::min(room, *rank), strides);
  return 0;
}

#define CONVOLUTION(direction)                                                                             \
  int cudnnGetConvolution##direction##Algorithm_v7(void*, void*, void*, void*, void*, int, int* count,     \
                                                   Algorithm* out) {                                       \
    return one_algorithm(count, out);                                                                      \
  }                                                                                                        \
  int cudnnFindConvolution##direction##AlgorithmEx(void*, void*, void*, void*, void*, void*, void*, void*, \
                                                   int, int* count, Algorithm* out) {                      \
    return one_algorithm(count, out);                                                                      \
  }                                                                                                        \
  int cudnnGetConvolution##direction##WorkspaceSize(void*, void*, void*, void*, void*, int, size_t* out) { \
    return *out = 0, memleak_emulator_no_workspace("convolutions");                                        \
  }
CONVOLUTION(Forward)
CONVOLUTION(BackwardData)
CONVOLUTION(BackwardFilter)

// stubs.py could write these only where cuDNN's headers are installed.
static int none_for_batch_norm(size_t* out) {
  return *out = 0, memleak_emulator_no_workspace("batch normalisation");
}
int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void*, int, int, void*, void*, void*, void*,
                                                             void*, size_t* out) {
  return none_for_batch_norm(out);
}
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void*, int, int, void*, void*, void*, void*, void*,
                                                      void*, void*, size_t* out) {
  return none_for_batch_norm(out);
}
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void*, int, int, void*, void*, size_t* out) {
  return none_for_batch_norm(out);
}
int cudnnDropoutGetStatesSize(void*, size_t* out) { return *out = 0, memleak_emulator_no_workspace(__func__); }

int cudnnCreateRNNDescriptor(Network** out) { return *out = new Network{}, 0; }
int cudnnDestroyRNNDescriptor(Network* network) { return delete network, 0; }
int cudnnSetRNNDescriptor_v8(Network* network, int, int cell, int, int is_bidirectional, int, int type, int,
                             int, int input, int hidden, int projected, int layers) {
  return *network = {cell, 1 + is_bidirectional, type, input, hidden, projected, layers}, 0;
}
int cudnnGetRNNWeightSpaceSize(void*, const Network* network, size_t* out) {
  return *out = network->layer_at(network->layers * network->directions) * network->element_bytes(), 0;
}
int cudnnGetRNNWeightParams(void*, const Network* network, int layer, size_t, char* buffer, int index,
                            Shape* matrix_shape, void** matrix, Shape* bias_shape, void** bias) {
  const Network& net = *network;
  auto describe = [&](Shape* shape, void** address, size_t offset, int rows, int columns) {
    if (shape) *shape = {net.type, {1, rows, columns}, {rows * columns, columns, 1}};
    if (address) *address = buffer + (net.layer_at(layer) + offset) * net.element_bytes();
  };
  if (index == 2 * net.gates()) {
    describe(matrix_shape, matrix, net.bias_at(layer, index), net.projected, net.hidden);
  } else {
    int columns = index < net.gates() ? net.input_of(layer) : net.projected;
    describe(matrix_shape, matrix, net.matrix_at(layer, index), net.hidden, columns);
    describe(bias_shape, bias, net.bias_at(layer, index), net.hidden, 1);
  }
  return 0;
}
// The reserve holds one number, by which the backward pass finds the forward pass's dropout.
int cudnnGetRNNTempSpaceSizes(void*, void*, int, void*, size_t* workspace, size_t* reserve) {
  if (workspace) *workspace = 0;
  if (reserve) *reserve = sizeof(int64_t);
  return memleak_emulator_no_workspace(__func__);
}
}
