---
- name: Remove all that sb has put on each node
  hosts: all
  gather_facts: false
  strategy: ansible.builtin.free
  tasks:
    - name: Looking for images of sb
      ansible.builtin.stat:
        path: "{{ sb_state }}/{{ sb_placed }}"
      register: placed

    - name: Find Docker
      ansible.builtin.import_tasks: tasks/find-docker.yml

    - name: Requiring Docker where there are images
      ansible.builtin.assert:
        that: docker_works or docker_missing or not placed.stat.exists
        fail_msg: "{{ docker_problem }}"

    - name: Removing containers and images
      ansible.builtin.command:
        argv:
          - sh
          - -c
          - "{{ lookup('ansible.builtin.file', 'remove.sh') }}"
          - remove
          - "{{ sb_label }}"
          - "{{ sb_state }}/{{ sb_placed }}"
        expand_argument_vars: false
      environment:
        DOCKER: "{{ (sb_sudo + ['docker']) | join(' ') }}"
      become: "{{ sb_become }}"
      when: docker_works
      timeout: 900
      changed_when: true

    - name: Removing what runs with --sudo left
      ansible.builtin.file:
        path: "{{ sb_state | dirname }}/sb-0"
        state: absent
      become: true
      when: sb_root_too

    - name: Removing sb's folder
      ansible.builtin.file:
        path: "{{ sb_state }}"
        state: absent
