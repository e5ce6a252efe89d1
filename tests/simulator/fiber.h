// A stack of its own and a place to resume, with the hints that the sanitizers need to follow.
#pragma once

#include <sanitizer/asan_interface.h>
#include <sanitizer/tsan_interface.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "scheduler.h"

// The built-in pair goes unnoticed by the sanitizers, but Clang lacks it on aarch64.
#if defined(__clang__) && defined(__aarch64__)
#define BN_SET_JUMP _setjmp
#define BN_LONG_JUMP _longjmp
using JumpBuffer = jmp_buf;
#else
#define BN_SET_JUMP __builtin_setjmp
#define BN_LONG_JUMP __builtin_longjmp
using JumpBuffer = void* [5];
#endif

namespace simulator {

// Tell ThreadSanitizer that what came before `release` happens before what follows `acquire`.
#ifdef SANITIZE_THREAD
inline void release(void* clock) { __tsan_release(clock); }
inline void acquire(void* clock) { __tsan_acquire(clock); }
#else
inline void release(void*) {}
inline void acquire(void*) {}
#endif

class Fiber {
 public:
  // Stands for the calling thread itself.
  Fiber() {
#ifdef SANITIZE_THREAD
    identity_ = __tsan_get_current_fiber();
#endif
  }

  // `body` must never return.
  explicit Fiber(void (*body)()) : body_(body), stack_bytes_(kStackBytes) {
    stack_ = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack_ == MAP_FAILED) fail("no memory for a fiber's stack");
#ifdef SANITIZE_THREAD
    identity_ = __tsan_create_fiber(0);
#endif
  }

  // Suspends this fiber, which must be the running one, until another switches back.
  __attribute__((noinline)) void switch_to(Fiber& next) {
    previous_ = this;
    running_ = &next;
#ifdef SANITIZE_ADDRESS
    __sanitizer_start_switch_fiber(&fake_stack_, next.stack_, next.stack_bytes_);
#endif
#ifdef SANITIZE_THREAD
    __tsan_switch_to_fiber(next.identity_, __tsan_switch_to_fiber_no_sync);
#endif
    // Unlike swapcontext, these make no system call.
    if (BN_SET_JUMP(resume_) == 0) jump();
    arrive();
  }

 private:
  static constexpr size_t kStackBytes = 64 << 10;
  static inline Fiber *previous_, *running_;

  [[noreturn]] __attribute__((noinline)) static void jump() {
    if (!running_->body_) BN_LONG_JUMP(running_->resume_, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = const_cast<void*>(running_->stack_);
    context.uc_stack.ss_size = running_->stack_bytes_;
    makecontext(&context, start, 0);
    setcontext(&context);
    fail("a fiber did not start");
  }

  static void start() {
    arrive();
    void (*body)() = running_->body_;
    running_->body_ = nullptr;
    body();
  }

  static void arrive() {
#ifdef SANITIZE_ADDRESS
    __sanitizer_finish_switch_fiber(running_->fake_stack_, &previous_->stack_,
                                    &previous_->stack_bytes_);
#endif
  }

  void (*body_)() = nullptr;  // until it has started
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  JumpBuffer resume_;
  void *fake_stack_ = nullptr, *identity_ = nullptr;
};

}  // namespace simulator
