
input: {file: rows.csv}
request: {url: "{{ env.BASE }}/keyless", json: {id: {from: id}}}
