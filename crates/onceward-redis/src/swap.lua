-- Compares and stores one key. value.rs has the layout of a value and of the arguments.
local call, unpack, key = redis.call, struct.unpack, KEYS[1]
local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]
local expect, token, step, at = unpack('>Bc16dd', ARGV[1])
local expiry = at < 0 and 'PX' or 'PXAT'
local new = #ARGV[2] > 0 and struct.pack('>d', at < 0 and now or at) .. ARGV[2]

local old
if expect == 0 then
  -- A new key takes one command. If the server's memory is full, it is still read.
  old = redis.pcall('SET', key, new, 'NX', 'GET', expiry, ARGV[3])
  if not old then return now end
end
if type(old) ~= 'string' then old = call('GET', key) end

local met = expect == 0
if old then
  if #old < 65 then return {now, old} end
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
if not met then return {now, old} end

if new then call('SET', key, new, expiry, ARGV[3]) else call('DEL', key) end
return now
