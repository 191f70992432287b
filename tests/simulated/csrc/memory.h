// A caching allocator with CUDA's rules, and a record of accesses that shows races between streams.
#pragma once

#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "streams.h"

namespace sim {

struct Access {
  const char *begin, *end;
  bool writes;
  std::string kernel;
  int stream;
  int64_t tick;

  std::string describe() const {
    return kernel + (writes ? " writes" : " reads") + " on stream " + std::to_string(stream);
  }
};

struct Block {
  size_t size;
  int stream;                    // Only this stream gets the block again.
  std::set<int> other_streams;   // From `record_stream`.
  Clock reusable_after;          // When those were done with it.
  std::vector<Access> accesses;  // They outlive a tensor, so a block that is reused too early shows too.
};

class Memory {
 public:
  int64_t reserved_bytes = 0, allocated_bytes = 0;
  std::set<std::string> problems;

  char* allocate(size_t bytes) {
    std::lock_guard lock(state_mutex);
    size_t size = (bytes + kUnit - 1) / kUnit * kUnit;
    allocated_bytes += size;
    int pool = capturing ? kGraphs : current_stream;
    auto [first, last] = free_.equal_range({pool, size});
    for (auto candidate = first; candidate != last; ++candidate) {
      if (char* data = candidate->second; host_clock.includes(blocks_.at(data).reusable_after)) {
        free_.erase(candidate);
        return data;
      }
    }
    char* data = static_cast<char*>(std::aligned_alloc(kUnit, size));
    std::memset(data, 0xFF, size);  // NaN, in every floating-point type.
    blocks_[data] = {.size = size, .stream = pool};
    reserved_bytes += size;
    return data;
  }

  void release(char* data) {
    std::lock_guard lock(state_mutex);
    Block& block = blocks_.at(data);
    allocated_bytes -= block.size;
    if (block.stream == kGraphs) return;
    for (int stream : std::exchange(block.other_streams, {})) {
      block.reusable_after.ticks[stream] = stream_clocks[stream].ticks[stream];
    }
    free_.insert({{block.stream, block.size}, data});
  }

  void record_stream(char* data, int stream) {
    std::lock_guard lock(state_mutex);
    if (Block& block = blocks_.at(data); stream != block.stream) block.other_streams.insert(stream);
  }

  void report(const std::string& problem) {
    std::lock_guard lock(state_mutex);
    problems.insert(problem);
  }

  bool starts_a_block(char* data) {
    std::lock_guard lock(state_mutex);
    return blocks_.contains(data);
  }

  // The device must be idle.
  void empty_cache() {
    std::lock_guard lock(state_mutex);
    for (auto& [key, data] : std::exchange(free_, {})) {
      reserved_bytes -= key.second;
      blocks_.erase(data);
      std::free(data);
    }
  }

  // Notes that a kernel on the current stream uses these bytes, and reports it if that is a race.
  void access(char* begin, size_t bytes, bool writes, const std::string& kernel) {
    if (!bytes) return;
    if (capturing) return capturing->accesses.push_back([=, this] { access(begin, bytes, writes, kernel); });
    std::lock_guard lock(state_mutex);
    Clock& now = stream_clocks[current_stream];
    now.include(host_clock);
    Access next{begin, begin + bytes, writes, kernel, current_stream, ++now.ticks[current_stream]};
    std::vector<Access>& accesses = std::prev(blocks_.upper_bound(begin))->second.accesses;
    for (const Access& earlier : accesses) {
      bool overlap = earlier.begin < next.end && next.begin < earlier.end;
      if (overlap && (writes || earlier.writes) && earlier.tick > now.ticks[earlier.stream]) {
        problems.insert(next.describe() + " and may overtake where " + earlier.describe());
      }
    }
    // Whatever races with an access that this one covers also races with this one.
    std::erase_if(accesses, [&](const Access& earlier) {
      bool covered = next.begin <= earlier.begin && earlier.end <= next.end;
      return covered && (writes || (!earlier.writes && earlier.stream == next.stream));
    });
    accesses.push_back(next);
  }

 private:
  static constexpr size_t kUnit = 512;
  static constexpr int kGraphs = -1;  // In place of a stream. What a capture allocates is never used again.
  std::map<char*, Block> blocks_;
  std::multimap<std::pair<int, size_t>, char*> free_;  // By stream and size.
};

inline Memory& memory = *new Memory;

}  // namespace sim
