---
# Finds out how Docker can be used. Where it cannot, `docker_problem` says why and what to do.
- name: Looking for Docker
  ansible.builtin.command: docker version
  register: directly
  timeout: 60
  changed_when: false
  ignore_errors: true

- name: Trying Docker through sudo
  ansible.builtin.command: docker version
  become: true
  register: through_sudo
  when: directly is failed and 'permission denied' in directly.stderr | default('') | lower
  timeout: 60
  changed_when: false
  ignore_errors: true

- name: Seeing whether sudo asks for a password
  ansible.builtin.command: sudo -n -k docker --version # noqa: command-instead-of-module
  register: unasked
  when: through_sudo is not skipped and through_sudo is succeeded
  changed_when: false
  failed_when: false

- name: Noting how to use Docker
  vars:
    said: "{{ (directly.stderr_lines | default([]) or [directly.msg | default('')]) | last }}"
  ansible.builtin.set_fact:
    sb_sudo: "{{ unasked is not skipped }}"
    docker_missing: "{{ 'Errno 2' in directly.msg | default('') or directly.rc | default(0) == 2 }}"
    docker_works: "{{ directly is succeeded or unasked is not skipped }}"
    docker_problem: >-
      {% if through_sudo is not skipped %}
      its login may use Docker neither directly nor through sudo; add it to the group docker, or give the
      password for sudo with --host-password
      {% else %}
      Docker does not answer ({{ said }}); start it, as with 'systemctl start docker'
      {% endif %}
    sb_found:
      sudo: "{{ unasked is not skipped }}"
      sudo_asks: "{{ unasked.rc | default(0) != 0 }}"
