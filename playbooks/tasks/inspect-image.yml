---
- name: Looking at its image
  ansible.builtin.command:
    argv: "{{ sb_sudo + ['docker', 'image', 'inspect', sb_image] }}"
  become: "{{ sb_become }}"
  register: inspected
  timeout: 120
  changed_when: false
  failed_when: false

- name: Noting the image
  ansible.builtin.set_fact:
    sb_found:
      inspected: "{{ (inspected.stdout | from_json | first) if inspected.rc == 0 else {} }}"
