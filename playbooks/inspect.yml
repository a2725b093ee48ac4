---
- name: See which image each node now holds
  hosts: all
  gather_facts: false
  strategy: ansible.builtin.free
  tasks:
    - name: Inspect
      ansible.builtin.import_tasks: tasks/inspect-image.yml
