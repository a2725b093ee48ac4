---
- name: Make the virtual environment on each node
  hosts: all
  gather_facts: false
  strategy: ansible.builtin.free
  tasks:
    - name: Creating a virtual environment
      ansible.builtin.command:
        argv: ["{{ ansible_python_interpreter }}", -m, venv, --clear, "{{ sb_venv }}"]
      register: created
      changed_when: true
      ignore_errors: true

    - name: Requiring it
      ansible.builtin.assert:
        that: created is succeeded
        fail_msg: >-
          {{ ansible_python_interpreter }} cannot make a virtual environment
          ({{ (created.stderr_lines + created.stdout_lines + ['']) | first }}); on Debian and Ubuntu, install python3-venv

    - name: Installing the packages
      ansible.builtin.command:
        argv:
          - sh
          - -c
          - "{{ lookup('ansible.builtin.file', 'install.sh') }}"
          - install
          - "{{ sb_venv }}"
          - "{{ sb_wheels }}"
          - "{{ sb_requirements }}"
        stdin: "{{ sb_exports }}"
        expand_argument_vars: false
      register: installed
      no_log: true
      timeout: 7200
      changed_when: true
      ignore_errors: true

    - name: Requiring them
      ansible.builtin.assert:
        that: installed is succeeded
        fail_msg: >-
          pip failed ({{ (installed.stderr_lines | default([]) or [installed.msg]) | last }}); give it an index or
          a proxy with --build-arg, or the packages with --wheels

    - name: Try it
      ansible.builtin.import_tasks: tasks/try-venv.yml

    - name: Requiring all its GPUs
      ansible.builtin.assert:
        that: venv_works
        fail_msg: >-
          {% if tried is succeeded %}
          torch {{ sb_found.torch }} sees {{ tried.stdout_lines[-1] }} of {{ sb_gpus }} GPUs; name the index of the
          build for them with --build-arg PIP_EXTRA_INDEX_URL=URL, or see what 'sb node check' says
          {% else %}
          its packages do not load ({{ (tried.stderr_lines | default([]) or [tried.msg]) | last }}); if programs
          may not run from {{ sb_state }}, set SB_STATE_DIR on the node
          {% endif %}

    - name: Recording it
      ansible.builtin.copy:
        dest: "{{ sb_record_file }}"
        content: "{{ sb_recipe }}"
        mode: "0600"
