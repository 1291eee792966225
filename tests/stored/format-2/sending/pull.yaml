
input:
  http: {url: "{{ env.BASE }}/pull", query: {since: "{{ state }}"}}
  incremental: {cursor: row.at}
output: {file: pulled.jsonl}
