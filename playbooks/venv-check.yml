---
- name: See which nodes already have the virtual environment
  hosts: all
  gather_facts: false
  strategy: ansible.builtin.free
  tasks:
    - name: Looking for an earlier deploy
      ansible.builtin.slurp:
        path: "{{ sb_record_file }}"
      register: record
      failed_when: false

    - name: Try it
      ansible.builtin.import_tasks: tasks/try-venv.yml

    - name: Noting whether it will do
      ansible.builtin.set_fact:
        sb_found:
          sound: "{{ venv_works and record.content | default('') | b64decode == sb_recipe }}"
