-- Compares and stores one key. value.rs has the layout of a value and of the arguments.
-- The reply is the time, and 1 if the key was written or else its expiry and what it holds.
local key, value = KEYS[1], ARGV[2]
local expect, token, step = struct.unpack('>Bc16d', ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]

local old, expires_ms, met = redis.call('GET', key), redis.call('PEXPIRETIME', key), expect == 0
if old then
  if #old < 65 or expires_ms < 0 then return {now, expires_ms, old} end
  local before_expiry, old_token, old_step, held_for, kept_for = struct.unpack('>dc16ddd', old)
  -- These differ by the margin of a second, unless one is damaged.
  if not (math.abs(before_expiry - kept_for - 1e6) <= 2000) then return {now, expires_ms, old} end
  local age = now - (expires_ms * 1000 - before_expiry)
  if age >= kept_for then
    old = false
  elseif expect == 1 then
    met = old_token == token and old_step == step
  else
    met = expect == 2 and old_token == token and old_step < step and held_for > 0 and age < held_for
  end
end
if not met then
  if not old then return {now} end
  return {now, expires_ms, old}
end

if #value == 0 then redis.call('DEL', key) else redis.call('SET', key, value, ARGV[3], ARGV[4]) end
return {now, 1}
