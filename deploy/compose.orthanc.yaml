# A PACS to try Maculink with:  docker compose -f compose.yaml -f compose.orthanc.yaml up -d
# The roles read orthanc.toml in place of maculink.toml. Orthanc is at http://127.0.0.1:8042.
x-trial: &trial
  volumes: ["./orthanc.toml:/etc/maculink/maculink.toml:ro"]

services:
  listener: *trial
  worker: *trial
  web: *trial

  orthanc:
    image: orthancteam/orthanc:26.4.2
    environment:
      ORTHANC__DICOM_AET: ORTHANC
      ORTHANC__AUTHENTICATION_ENABLED: "true"
      ORTHANC__REGISTERED_USERS: >-
        {"maculink": "${ORTHANC_PASSWORD:?put a password of letters and digits in deploy/.env}"}
    ports: ["127.0.0.1:4242:4242", "127.0.0.1:8042:8042"]
    volumes: ["orthanc:/var/lib/orthanc/db"]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

volumes:
  orthanc:
