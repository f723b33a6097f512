#!lua flags=allow-oom
-- Owners' writes, with no more commands than they need. The reply has a digit for each key: 1 if it
-- was written, and 0 if swap.lua must judge it. No error may hide the writes before it.
local call, unpack, written = redis.pcall, struct.unpack, ''
for i = 1, #KEYS do
  local key, digit = KEYS[i], '0'
  local old = call('GET', key)
  if type(old) == 'string' and #old >= 65 then
    local before_expiry, token, step, held_for = unpack('>dc16dd', old)
    local value = ARGV[2 * i - 1]
    local new_token, new_step = unpack('>c16d', value, 9)
    -- PTTL counts from the start of a millisecond, so the age may be one more.
    if token == new_token and step < new_step and held_for > 0
      and before_expiry - (call('PTTL', key) - 1) * 1000 < held_for
      and call('SET', key, value, 'PX', ARGV[2 * i]).ok then
      digit = '1'
    end
  end
  written = written .. digit
end
return written
