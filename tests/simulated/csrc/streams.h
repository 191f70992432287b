// Streams and events, as vector clocks: they tell what a real device could not have reordered.
#pragma once

#include <algorithm>
#include <array>
#include <mutex>
#include <set>
#include <stdexcept>
#include <vector>

#include "queue.h"

namespace sim {

constexpr int kStreams = 32;

// A point in time, by what is certain to be over at it.
struct Clock {
  std::array<int64_t, kStreams> ticks{};  // For each stream, how many of its accesses to memory.
  int64_t ticket = 0;                     // In the queue.
  bool captured = false;                  // It is an event inside a graph.

  void include(const Clock& other) {
    for (int stream = 0; stream < kStreams; stream++) ticks[stream] = std::max(ticks[stream], other.ticks[stream]);
    ticket = std::max(ticket, other.ticket);
  }

  bool includes(const Clock& other) const {
    return std::equal(ticks.begin(), ticks.end(), other.ticks.begin(), std::greater_equal());
  }
};

// Guards the clocks and the memory. Never hold it while a kernel runs, or while waiting for one.
inline std::mutex& state_mutex = *new std::mutex;
inline std::array<Clock, kStreams> stream_clocks;
// What the host has waited for. The device is taken to be as late as this allows.
inline Clock host_clock;
inline int64_t host_waits = 0, event_waits = 0;
inline thread_local int current_stream = 0;

// What was launched during a capture. As in a CUDA graph, the kernels have only the addresses of their memory.
struct Graph {
  std::vector<Kernel> kernels;
  std::vector<std::function<void()>> accesses;
  std::set<int> streams{current_stream};  // One joins by waiting for an event of the capture.
};
inline Graph* capturing = nullptr;

// As in torch, streams are dealt out in turn, so two may be the same. The priority -2 has a pool of its own.
inline int new_stream(int priority = 0) {
  static int made = 0;
  std::lock_guard lock(state_mutex);
  return priority == -2 ? kStreams - 1 : 1 + made++ % (kStreams - 2);
}

inline Clock record_event(int stream) {
  std::lock_guard lock(state_mutex);
  return stream_clocks[stream];
}

inline void wait_on_stream(int stream, const Clock& event) {
  std::lock_guard lock(state_mutex);
  stream_clocks[stream].include(event);
}

inline void wait_on_host(const Clock& event) {
  if (capturing) throw std::runtime_error("The host may not wait for the device while a graph is captured.");
  queue.wait_for(event.ticket);
  std::lock_guard lock(state_mutex);
  host_clock.include(event);
  host_waits++;
}

inline void wait_for_device() {
  Clock all;
  for (int stream = 0; stream < kStreams; stream++) all.include(record_event(stream));
  wait_on_host(all);
}

inline void launch(Kernel kernel) {
  if (capturing) return capturing->kernels.push_back(std::move(kernel));
  wait_on_stream(current_stream, Clock{.ticket = queue.launch(std::move(kernel), record_event(current_stream).ticket)});
}

}  // namespace sim
