services:
  builder:
    image: example/builder:1
    volumes: ["/var/run/docker.sock:/var/run/docker.sock"]
  other:
    image: example/other:1
    privileged: true
    volumes: ["/var/run/docker.sock:/var/run/docker.sock"]
