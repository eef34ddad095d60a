#!/bin/sh
# Starts Grafana, given as the arguments, without its default password.
set -eu

if [ -z "${GF_SECURITY_ADMIN_PASSWORD:-}" ]; then
  file="${GF_PATHS_DATA:-/var/lib/grafana}/admin-password"
  [ -s "$file" ] || (umask 077 && head -c 18 /dev/urandom | base64 >"$file")
  GF_SECURITY_ADMIN_PASSWORD=$(cat "$file")
  export GF_SECURITY_ADMIN_PASSWORD
  echo "Grafana's user is admin. For the password: docker compose exec grafana cat $file"
fi

# Looking needs no login, as long as only this machine can look.
if [ "${GRAFANA_BIND:-}" = 127.0.0.1 ]; then
  export GF_AUTH_ANONYMOUS_ENABLED=true
fi
exec "$@"
