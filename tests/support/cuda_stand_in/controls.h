// What a test can do with the stand-in driver, beyond CUDA's own calls.
#pragma once

#include <cstdint>

extern "C" {

// Makes host memory that the test owns count as one device allocation. Returns its device address.
uint64_t stand_in_adopt(void* host, uint64_t size);
void stand_in_disown(void* host);

// Where some bytes of one device allocation really are, for a fake NIC that reads them in place.
void* stand_in_reach(uint64_t address, uint64_t size);

// 0 turns the streams' random delays off.
void stand_in_set_delay(uint64_t longest_us);
void stand_in_set_free_bytes(uint64_t bytes);

// The null stream plays the engine's. These queue a copy between any host addresses on it, as a
// forward pass that reads or writes the cache would be, and wait for it.
void stand_in_engine_copy(void* to, const void* from, uint64_t size);
void stand_in_engine_synchronize();

// Closes or opens a gate: "engine", "to_device", "to_host" or "kernel". The engine's stream waits
// at its gate from the moment that closes. At the others, each such operation waits, but only
// copies of 512 KiB and more: a kernel's tables are smaller.
void stand_in_set_gate(const char* name, int is_open);

// The named driver function succeeds `successes` more times, and then fails `failures` times.
// The name "wrong_bytes" has a kernel change a byte of its buffer instead.
void stand_in_fail(const char* name, uint64_t successes, uint64_t failures);

// How often a driver function was called, or one of these:
// - now: "allocated_bytes", "pinned_bytes", and "handles" (contexts, modules, streams and events);
// - copied: "to_device_bytes" and "to_host_bytes";
// - for cuMemHostRegister: "largest_pin_bytes", "pinning_us" spent in it, and
//   "shortest_pin_pause_us" between two calls.
uint64_t stand_in_count(const char* name);

// Undoes the settings above, and zeroes the counts.
void stand_in_reset();
}
