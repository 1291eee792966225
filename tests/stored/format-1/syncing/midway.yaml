
input:
  http: {url: "{{ env.BASE }}/paged", query: {page: "{{ page }}"}}
  records: body.data
  paginate: {next: body.next}
  incremental: {cursor: row.at}
output: {file: paged.jsonl}
