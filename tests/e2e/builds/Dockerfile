FROM scratch AS base
ADD base.tar /

# openssh-client adds a group and gives it a program.
FROM base
RUN apt-get update && apt-get install -y --no-install-recommends openssh-client python3-pip
RUN useradd -m app && chown -R app:app /opt
USER app
RUN touch /opt/file ~/file
