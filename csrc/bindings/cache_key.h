// The plan cache's key: everything about a call's arguments but their tensors' addresses and
// values.
#pragma once

#include "bindings/layout.h"

namespace te_attn::bindings {

struct KeyRules {
  py::tuple tensor_types;  // those whose memory a kernel may read
  py::tuple lazy_tests;    // functions that say whether a tensor's memory is not its values
  py::dict holders;        // for other types, a function that gives the tuple of tensors inside
  // This many of the first tensors have been saved for a backward. They passed the lazy tests then,
  // but their storage may have shrunk since, and if so they have no key.
  int saved_count;
};

// A function of (context, scalars, tensors, key_axis) that returns (key, found).
//
// `context` is any hashable. `scalars` and `tensors` are tuples, lists or dicts, nested at will, of
// None, numbers and strings, and the second also of tensors, of which k and v come second and
// third. `found` lists None and then each tensor once. The process's NVTE_* and TE_ATTN_* variables
// join the key.
//
// key[0] alone leaves out the strides, and knows k's size along `key_axis` only by its highest bit.
// It does the same where that size recurs on v's same axis or on a later tensor's last. key[1] is
// that size. Arguments that break these rules give the key (None, 0), and `found` is then None.
py::cpp_function key_reader(const KeyRules& rules);

}  // namespace te_attn::bindings
