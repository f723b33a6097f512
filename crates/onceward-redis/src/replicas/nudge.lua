#!lua flags=allow-oom
-- Sends the replicas a write that changes nothing, because WAIT only waits up to its own client's
-- last write. The primary's log does not need it, and is spared a sync. The reply is 1 if it wrote.
redis.set_repl(redis.REPL_REPLICA)
local key = KEYS[1]
local expires_ms = redis.call('PEXPIRETIME', key)
if expires_ms > 0 then return redis.call('PEXPIREAT', key, string.format('%d', expires_ms)) end
if not redis.call('SET', key, '', 'NX', 'PX', 1000) then return 0 end
return redis.call('DEL', key)
