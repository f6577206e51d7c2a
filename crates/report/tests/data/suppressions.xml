<?xml version="1.0" encoding="utf-8"?>
<Output>
  <!-- capsan makes no such check, so this record has nothing to silence. -->
  <record>
    <kind>Initcheck</kind>
    <what><text>Uninitialized memory read of size 4 bytes</text></what>
    <where><func>histogram</func></where>
  </record>
  <record>
    <what><text>Invalid read of size 16 bytes</text></what>
    <where><func>wi.*</func></where>
    <hostStack>
      <frame><module>.*libcuda.so.*</module></frame>
      <frame><func>cudaLaunchKernel</func></frame>
      <frame><func>main</func></frame>
    </hostStack>
  </record>
</Output>
