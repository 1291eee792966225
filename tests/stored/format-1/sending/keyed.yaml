
input: {file: rows.csv, key: row.id}
request: {url: "{{ env.BASE }}/keyed", json: {id: {from: id}}}
output: {file: ids.csv, columns: {old: {from: id}, new: "{{ body.id }}"}}
