
input: {file: rows.csv, key: row.id}
request:
  method: PUT
  url: "{{ env.BASE }}/put/{{ row.id }}"
  auth: {oauth2: {token_url: "{{ env.BASE }}/token", client_id: ferry, refresh_token: first-refresh-token}}
