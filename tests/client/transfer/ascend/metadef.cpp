// The stand-in for libmetadef.so, of which Mooncake needs only the string class.
#include "stand_in.h"

ge::AscendString::AscendString(const char* text) : text_(std::make_shared<std::string>(text)) {}

bool ge::AscendString::operator<(const AscendString& other) const { return text() < other.text(); }
