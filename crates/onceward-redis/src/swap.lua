-- Compares and stores one key. value.rs has the layout of a value and of the arguments.
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
local expect, token, step, at, kept_for, rest = struct.unpack('>Bc16ddd', ARGV[1])
local old = redis.call('GET', KEYS[1])

local met = expect == 0
if old then
  if #old < 65 then return {now, old} end
  local old_at, old_token, old_step, held_for, old_kept_for = struct.unpack('>dc16ddd', old)
  if now >= old_at + old_kept_for then
    old = false
  elseif expect == 1 then
    met = old_token == token and old_step == step
  else
    met = expect == 2 and old_token == token and old_step < step
      and held_for > 0 and now < old_at + held_for
  end
end
if not met then return {now, old} end

if #ARGV[1] < rest then
  redis.call('DEL', KEYS[1])
else
  if at < 0 then at = now end
  local expires_ms = string.format('%d', (at + kept_for) / 1000 + 1)
  redis.call('SET', KEYS[1], struct.pack('>d', at) .. string.sub(ARGV[1], rest), 'PXAT', expires_ms)
end
return now
