// The extension module kvpool_client._native: the protocol's constants, and the loops that run once
// for each key. The data plane adds its own bindings. _native.pyi documents them all.
#include <nanobind/stl/map.h>
#include <nanobind/stl/vector.h>

#include <string>

#include "field_count.h"
#include "keys.h"
#include "packed.h"
#include "wire_format.h"

namespace nb = nanobind;
using namespace kvpool;

namespace kvpool {
void bind_data_plane(nb::module_& module);  // In kvpool_client/_transfer/native/python/.
}

namespace {

// The error messages name a key by its index in the call.
std::string name_key(size_t index) { return "key " + std::to_string(index); }

// The contents of a bytes object, or the UTF-8 of a str.
std::string_view bytes_of_key(PyObject* key, size_t index) {
  if (PyBytes_Check(key)) return {PyBytes_AS_STRING(key), size_t(PyBytes_GET_SIZE(key))};
  if (!PyUnicode_Check(key)) {
    const std::string message =
        name_key(index) + " is of type " + Py_TYPE(key)->tp_name + "; pass bytes or str";
    throw nb::type_error(message.c_str());
  }
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(key, &size);
  if (!data) throw nb::python_error();
  return {data, size_t(size)};
}

nb::bytes pack_keys(nb::list keys, size_t max_key_bytes) {
  constexpr size_t kPrefetchDistance = 16;
  std::vector<Key> packed;
  packed.reserve(keys.size());
  for (nb::handle key : keys) {
    const size_t index = packed.size();
    if (index + kPrefetchDistance < keys.size()) {
      // The first 64 bytes of an object can span two cache lines.
      const char* object =
          reinterpret_cast<char*>(PyList_GET_ITEM(keys.ptr(), index + kPrefetchDistance));
      __builtin_prefetch(object, 1);
      __builtin_prefetch(object + 63);
    }
    const std::string_view bytes = bytes_of_key(key.ptr(), index);
    if (bytes.size() > max_key_bytes)
      throw std::invalid_argument(name_key(index) + " is " + std::to_string(bytes.size()) +
                                  " bytes long, and the limit is " + std::to_string(max_key_bytes) +
                                  "; pass a digest of it instead");
    packed.push_back(to_key(bytes.data(), bytes.size()));
  }
  return pack(packed);
}

// A list of `names[code]`, for each byte of `codes`.
nb::list decode_each(nb::bytes codes, nb::tuple names) {
  const std::string_view all(codes.c_str(), codes.size());
  auto list = nb::steal<nb::list>(PyList_New(all.size()));
  for (size_t i = 0; i < all.size(); ++i) {
    size_t code = uint8_t(all[i]);
    if (code >= names.size()) throw std::invalid_argument("the master sent an unknown outcome");
    PyList_SET_ITEM(list.ptr(), i, Py_NewRef(PyTuple_GET_ITEM(names.ptr(), code)));
  }
  return list;
}

// The first `width` bytes of each record whose byte in `rows` is set.
nb::bytes select_rows(nb::bytes records, nb::bytes rows, size_t width) {
  const size_t stride = rows.size() ? records.size() / rows.size() : width;
  if (stride < width) throw std::invalid_argument("there are fewer records than rows");
  const char* from = records.c_str();
  const char* chosen = rows.c_str();
  std::string taken;
  taken.reserve(rows.size() * width);
  for (size_t i = 0, count = rows.size(); i < count; ++i)
    if (chosen[i]) taken.append(from + i * stride, width);
  return nb::bytes(taken.data(), taken.size());
}

// `codes`, with the next of `updates` wherever `rows` is set.
nb::bytes replace_rows(nb::bytes codes, nb::bytes rows, nb::bytes updates) {
  std::string result(codes.c_str(), codes.size());
  const std::string_view chosen(rows.c_str(), rows.size());
  const std::string_view new_codes(updates.c_str(), updates.size());
  size_t next = 0;
  for (size_t i = 0; i < chosen.size(); ++i) {
    if (!chosen[i]) continue;
    result.at(i) = new_codes.at(next);
    ++next;
  }
  return nb::bytes(result.data(), result.size());
}

void bind_constants(nb::module_& m) {
  m.attr("KEY_BYTES") = sizeof(Key);
  static_assert(std::has_unique_object_representations_v<Ticket>, "Python assumes no padding");
  m.attr("TICKET_FIELDS") = nb::make_tuple(nb::make_tuple("write_id", sizeof(Ticket::write_id)),
                                           nb::make_tuple("offset", sizeof(Ticket::offset)),
                                           nb::make_tuple("size", sizeof(Ticket::size)),
                                           nb::make_tuple("node", sizeof(Ticket::node)),
                                           nb::make_tuple("extents", sizeof(Ticket::extent_count)));

  m.attr("WIRE_MAGIC") = nb::bytes(wire::kMagic, sizeof wire::kMagic);
  m.attr("WIRE_READ") = nb::bytes(&wire::kRead, 1);
  m.attr("WIRE_WRITE") = nb::bytes(&wire::kWrite, 1);
  m.attr("WIRE_ACCEPTED") = nb::bytes(&wire::kAccepted, 1);
  m.attr("WIRE_ALIGNMENT_BYTES") = wire::kAlignmentBytes;
  m.attr("WIRE_MAX_RANGES") = wire::kMaxRanges;
  m.attr("WIRE_KEEPALIVE_INTERVAL_S") = wire::kKeepAliveIntervalS;
  m.attr("WIRE_KEEPALIVE_PROBES") = wire::kKeepAliveProbes;
  m.attr("WIRE_REQUEST_FORMAT") = nb::str(wire::RequestHeader::kFormat);
  m.attr("WIRE_RANGE_FORMAT") = nb::str(wire::kRangeFormat);
  m.attr("WIRE_HANDSHAKE_FORMAT") = nb::str(wire::SegmentHandshake::kFormat);
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // Daemon threads may hold objects when Python exits.
  bind_constants(m);
  m.def("pack_keys", pack_keys);
  m.def("decode_each", decode_each);
  m.def("select_rows", select_rows);
  m.def("replace_rows", replace_rows);
  m.def("count_fields", [](nb::bytes message, const MessageTypes& types, size_t limit) {
    const auto* bytes = static_cast<const uint8_t*>(message.data());
    return count_fields({bytes, message.size()}, types, 0, limit);
  });
  bind_data_plane(m);
}
