<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>clicktally</groupId><artifactId>kafka-jars</artifactId><version>1</version>
  <dependencies>
    <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>4.1.0</version></dependency>
    <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka-streams</artifactId><version>4.1.0</version></dependency>
  </dependencies>
</project>
