#!lua flags=no-writes
-- Returns the commands that the store uses on a key such as ARGV[1], and that the user may not.
local key, denied = ARGV[1], {}
for _, command in ipairs {
  {'SET', key, ''}, {'GET', key}, {'DEL', key}, {'PTTL', key}, {'PEXPIRETIME', key}, {'TIME'},
  {'EVALSHA', '', '0'}, ARGV[2] == '1' and {'PEXPIREAT', key, '0'} or nil,
} do
  if not redis.acl_check_cmd(unpack(command)) then denied[#denied + 1] = command[1] end
end
return denied
