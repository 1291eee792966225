
input: {file: rows.csv}
request: {url: "{{ env.BASE }}/killed", json: {id: {from: id}}, idempotency_key: Idempotency-Key}
output: {file: ids.csv, columns: {old: {from: id}, new: "{{ body.id }}"}}
