#!/usr/bin/env bash
# More ways to handle the two PostgreSQL servers that `scripts/servers.sh --pair` makes. They keep
# the names `primary` and `standby`, whichever part each plays.
#
#   --shut-down NAME       stops it in good order, as a planned failover does
#   --follow NAME LEADER   makes the stopped server NAME the synchronous standby of LEADER
#   --pool PORT UPSTREAM   becomes a PgBouncer on PORT, before the port UPSTREAM
set -euo pipefail
PATH=$(ls -d /usr/lib/postgresql/*/bin 2>/dev/null | sort -V | tail -n 1):$PATH:/usr/sbin

# PostgreSQL and PgBouncer refuse to run as root.
as_postgres() {
    if [ "$(id -u)" = 0 ]; then (cd / && runuser -u postgres -- env PATH="$PATH" "$@"); else "$@"; fi
}

follow() {
    local dir=${ONCEWARD_SERVERS:?}/$1 leader=(-h 127.0.0.1 -p "$(cat "$ONCEWARD_SERVERS/$2.port")" -U onceward)
    find "$dir" -mindepth 1 -delete
    as_postgres pg_basebackup "${leader[@]}" -D "$dir" -R -c fast --no-sync
    # Once it is promoted, it goes on alone until it has a standby of its own.
    echo "synchronous_standby_names = ''" >>"$dir/postgresql.auto.conf"
    "$(dirname "$0")/servers.sh" --start "$1"
    for _ in $(seq 600); do
        case $(psql "${leader[@]}" -Atc "SELECT sync_state FROM pg_stat_replication WHERE state = 'streaming'" postgres) in
            async) psql "${leader[@]}" -qo /dev/null -c "ALTER SYSTEM SET synchronous_standby_names = '*'" -c 'SELECT pg_reload_conf()' postgres ;;
            sync) return ;;
        esac
        sleep 0.05
    done
    echo "$1 did not become the synchronous standby of $2" >&2
    return 1
}

pool() {
    local file=$ONCEWARD_SERVERS/pool-$1.ini user=()
    cat >"$file" <<CONF
[databases]
postgres = host=127.0.0.1 port=$2 user=onceward
plain = host=127.0.0.1 port=$2 user=plain
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = $1
unix_socket_dir =
auth_type = any
pool_mode = transaction
max_client_conn = 300
ignore_startup_parameters = extra_float_digits
server_tls_sslmode = disable
; By default it turns clients away for 15 seconds after the server was down.
server_login_retry = 1
CONF
    [ "$(id -u)" != 0 ] || user=(-u postgres)
    exec pgbouncer -q "${user[@]}" "$file"
}

case ${1:?give an action} in
    --shut-down) as_postgres pg_ctl -s -w -D "$ONCEWARD_SERVERS/$2" -m fast stop ;;
    --follow) follow "$2" "$3" ;;
    --pool) pool "$2" "$3" ;;
    *) echo "unknown action: $1" >&2; exit 2 ;;
esac
