-- Compares and stores each key. value.rs has the layout of a value and of a key's three arguments.
-- The reply is the time, and for each key 1 if it was written or else what it holds. For one key
-- that was written it is the time alone, because a table costs the server more.
local call, unpack = redis.call, struct.unpack
local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]
local stamp = struct.pack('>d', now)

local function swap(key, condition, value, expiry_ms)
  local expect, token, step, at = unpack('>Bc16dd', condition)
  local old, met = call('GET', key), expect == 0
  if old then
    if #old < 65 then return old end
    local old_at, old_token, old_step, held_for, kept_for = unpack('>dc16ddd', old)
    local unstamped = old_at < 0
    if unstamped then
      -- A plain SET wrote it. Its first field says how long before the key's expiry that was.
      local expires_ms = call('PEXPIRETIME', key)
      if expires_ms < 0 then return old end
      old_at = expires_ms * 1000 + old_at
    end
    if now >= old_at + kept_for then
      old = false
    elseif expect == 1 then
      met = old_token == token and old_step == step
    else
      met = expect == 2 and old_token == token and old_step < step
        and held_for > 0 and now < old_at + held_for
    end
    if old and unstamped and not met then old = struct.pack('>d', old_at) .. old:sub(9) end
  end
  if not met then return old end

  if #value == 0 then
    call('DEL', key)
  elseif at < 0 then
    call('SET', key, stamp .. value, 'PX', expiry_ms)
  else
    call('SET', key, struct.pack('>d', at) .. value, 'PXAT', expiry_ms)
  end
  return 1
end

if #KEYS == 1 then
  local reply = swap(KEYS[1], ARGV[1], ARGV[2], ARGV[3])
  return reply == 1 and now or {now, reply}
end

-- A key that fails was not written. It gets 0, and is sent again alone to learn its error.
local replies = {now}
for i = 1, #KEYS do
  local ran, reply = pcall(swap, KEYS[i], ARGV[3 * i - 2], ARGV[3 * i - 1], ARGV[3 * i])
  if ran then replies[i + 1] = reply else replies[i + 1] = 0 end
end
return replies
