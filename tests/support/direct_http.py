"""Makes HTTP requests to the tests' own servers, past any proxy that the environment names."""

import urllib.request

open_url = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
