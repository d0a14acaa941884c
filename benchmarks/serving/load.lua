-- Sends the items in a file in turn: bodies for POST, or paths for GET.
-- Arguments: the file, the content type, the API key and the method.
local requests, sent = {}, 0

function init(args)
  local file = assert(io.open(args[1], "rb"))
  for length in file:lines() do
    local headers = { ["Content-Type"] = args[2], Authorization = "Bearer " .. args[3] }
    local item = file:read(tonumber(length))
    requests[#requests + 1] = args[4] == "GET" and wrk.format("GET", item, headers)
      or wrk.format("POST", nil, headers, item)
  end
end

function request()
  sent = sent % #requests + 1
  return requests[sent]
end

function done(summary, latency)
  local errors = summary.errors
  print(summary.requests, summary.duration, errors.status,
    errors.connect + errors.read + errors.write + errors.timeout,
    latency:percentile(50), latency:percentile(99))
end
