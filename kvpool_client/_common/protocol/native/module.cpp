// The agent's extension module, and the bindings of its per-key loops. _native.pyi documents them.
#include <string>

#include "keys.h"
#include "packed.h"

namespace nb = nanobind;
using namespace kvpool;

namespace kvpool {
void bind_data_plane(nb::module_& module);  // In kvpool_client/_transfer/native/python/.
}

namespace {

nb::bytes pack_keys(nb::list keys, size_t longest) {
  std::vector<Key> packed;
  packed.reserve(keys.size());
  for (nb::handle key : keys) {
    if (size_t ahead = packed.size() + 16; ahead < keys.size()) {
      const char* object = reinterpret_cast<char*>(PyList_GET_ITEM(keys.ptr(), ahead));
      __builtin_prefetch(object, 1), __builtin_prefetch(object + 63);
    }
    auto name = [&] { return "key " + std::to_string(packed.size()); };
    const char* data;
    Py_ssize_t size;
    if (PyBytes_Check(key.ptr())) {
      data = PyBytes_AS_STRING(key.ptr()), size = PyBytes_GET_SIZE(key.ptr());
    } else if (PyUnicode_Check(key.ptr())) {
      if (!(data = PyUnicode_AsUTF8AndSize(key.ptr(), &size))) throw nb::python_error();
    } else {
      throw nb::type_error(
          (name() + " is of type " + Py_TYPE(key.ptr())->tp_name + "; pass bytes or str").c_str());
    }
    if (size_t(size) > longest)
      throw std::invalid_argument(name() + " is " + std::to_string(size) +
                                  " bytes long, and the limit is " + std::to_string(longest) +
                                  "; pass a digest of it instead");
    packed.push_back(to_key(data, size));
  }
  return pack(packed);
}

// A list of `names[code]`, for each byte of `codes`.
nb::list name_codes(nb::bytes codes, nb::tuple names) {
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
  const char *from = records.c_str(), *chosen = rows.c_str();
  std::string taken;
  taken.reserve(rows.size() * width);
  for (size_t i = 0, count = rows.size(); i < count; ++i)
    if (chosen[i]) taken.append(from + i * stride, width);
  return nb::bytes(taken.data(), taken.size());
}

// `codes`, with the next of `updates` wherever `rows` is set.
nb::bytes replace_rows(nb::bytes codes, nb::bytes rows, nb::bytes updates) {
  std::string result(codes.c_str(), codes.size());
  const std::string_view chosen(rows.c_str(), rows.size()), news(updates.c_str(), updates.size());
  for (size_t i = 0, next = 0; i < chosen.size(); ++i)
    if (chosen[i]) result.at(i) = news.at(next++);
  return nb::bytes(result.data(), result.size());
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // Daemon threads may hold objects when Python exits.
  m.def("pack_keys", pack_keys);
  m.def("name_codes", name_codes);
  m.def("select_rows", select_rows);
  m.def("replace_rows", replace_rows);
  bind_data_plane(m);
}
