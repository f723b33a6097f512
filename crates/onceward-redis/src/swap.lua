-- Compares and stores each key. value.rs has the layout of a value and of a key's three arguments.
-- The reply is the time, and for each key 1 if it was written or else what it holds.
local call, unpack = redis.call, struct.unpack
local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]
local stamp = struct.pack('>d', now)

local function swap(key, condition, value, expiry_ms)
  local expect, token, step, at = unpack('>Bc16dd', condition)
  local expiry = at < 0 and 'PX' or 'PXAT'
  local new = #value > 0 and (at < 0 and stamp or struct.pack('>d', at)) .. value

  local old
  if expect == 0 then
    -- A new key takes one command. If the server's memory is full, it is still read.
    old = redis.pcall('SET', key, new, 'NX', 'GET', expiry, expiry_ms)
    if not old then return 1 end
  end
  if type(old) ~= 'string' then old = call('GET', key) end

  local met = expect == 0
  if old then
    if #old < 65 then return old end
    local old_at, old_token, old_step, held_for, kept_for = unpack('>dc16ddd', old)
    if now >= old_at + kept_for then
      old = false
    elseif expect == 1 then
      met = old_token == token and old_step == step
    else
      met = expect == 2 and old_token == token and old_step < step
        and held_for > 0 and now < old_at + held_for
    end
  end
  if not met then return old end

  if new then call('SET', key, new, expiry, expiry_ms) else call('DEL', key) end
  return 1
end

if #KEYS == 1 then return {now, swap(KEYS[1], ARGV[1], ARGV[2], ARGV[3])} end

-- A key that fails was not written. It gets 0, and is sent again alone to learn its error.
local replies = {now}
for i = 1, #KEYS do
  local ran, reply = pcall(swap, KEYS[i], ARGV[3 * i - 2], ARGV[3 * i - 1], ARGV[3 * i])
  if ran then replies[i + 1] = reply else replies[i + 1] = 0 end
end
return replies
