// Runs the kernels on the CPU.
//
// A kernel normally runs at once. But a collective has to wait for other ranks, and the host must not wait
// with it. So collectives, and the kernels that follow one, queue up for the device's own thread.
#pragma once

#include <Python.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

namespace sim {

using Kernel = std::function<void()>;

class Queue {
 public:
  // Returns the ticket to wait for. An empty kernel stands for a collective. It has to follow `after`.
  int64_t launch(Kernel kernel, int64_t after) {
    std::unique_lock lock(mutex_);
    if (kernel && finished_ >= after) {
      lock.unlock();
      kernel();
      return 0;
    }
    waiting_.push_back(std::move(kernel));
    changed_.notify_all();
    return ++launched_;
  }

  // For the device's thread, which makes the collective and then calls `finish_one`.
  void run_until_collective() {
    while (Kernel kernel = take()) {
      kernel();
      finish_one();
    }
  }

  void finish_one() {
    std::lock_guard lock(mutex_);
    finished_++;
    changed_.notify_all();
  }

  void wait_for(int64_t ticket) {
    // The device's thread needs Python for its collectives.
    PyThreadState* python = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return finished_ >= ticket; });
    }
    if (python) PyEval_RestoreThread(python);
  }

  int64_t last_ticket() {
    std::lock_guard lock(mutex_);
    return launched_;
  }

 private:
  Kernel take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !waiting_.empty(); });
    Kernel kernel = std::move(waiting_.front());
    waiting_.pop_front();
    return kernel;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Kernel> waiting_;
  int64_t launched_ = 0, finished_ = 0;
};

// Like all state of the device it is never destroyed, since tensors may outlive it at exit.
inline Queue& queue = *new Queue;

}  // namespace sim
